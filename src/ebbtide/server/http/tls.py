"""Loads the server's certificate, with one-line errors."""

import ssl

from ebbtide.config.server import ServerSettings
from ebbtide.types.errors import SettingsError


def tls_context(settings: ServerSettings) -> ssl.SSLContext | None:
    """None if TLS is off."""
    if settings.ssl_certfile is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(settings.ssl_cert_reqs)
    key = settings.ssl_keyfile
    source = f"--ssl-certfile {settings.ssl_certfile}" + (
        f" with --ssl-keyfile {key}" if key else ""
    )
    try:
        # An empty password makes an encrypted key fail, where none would prompt at the terminal.
        context.load_cert_chain(settings.ssl_certfile, key, password="")
        if settings.ssl_ca_certs is not None:
            source = f"--ssl-ca-certs {settings.ssl_ca_certs}"
            context.load_verify_locations(settings.ssl_ca_certs)
    except OSError as error:
        raise SettingsError(
            f"cannot use {source}: {error.strerror}. Give PEM files, and a key that matches the "
            "certificate and has no password."
        ) from None
    if settings.ssl_ciphers is not None:
        try:
            context.set_ciphers(settings.ssl_ciphers)
        except ssl.SSLError:
            raise SettingsError(f"--ssl-ciphers {settings.ssl_ciphers} names no cipher.") from None
    return context
