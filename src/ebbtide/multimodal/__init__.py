"""Images: where they come from, their headers, each family's tiles and tokens, and decoding.

Only a request that has an image imports Pillow.
"""
