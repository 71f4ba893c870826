from ebbtide.backends.cuda.kernels.attention import Pieces, attend
from ebbtide.backends.cuda.kernels.paging import LayerCache, write_cache
from ebbtide.types.cache import attention_spec
from tests.backends.cuda.variants import BF16, INT32, zeros


def compile_attention():
    words = zeros(INT32, 2, 6)
    cache = LayerCache(attention_spec(1, 8, 128), 16, zeros(BF16, 16), words, 32768)
    queries = write_cache(zeros(BF16, 2, 48 * 128), cache, words, words, None, None)
    attend(queries, cache, Pieces(words, 4, 2), queries, 1.0, None)
