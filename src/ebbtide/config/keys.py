"""Settles a server's API keys as it starts. A key that is set but blank never means "no key"."""

import dataclasses
import os

from ebbtide.config.layers import ServeSettings
from ebbtide.config.parsing.checking import notice
from ebbtide.config.server import KEY_VARIABLES
from ebbtide.types.errors import SettingsError


def with_keys(settings: ServeSettings) -> ServeSettings:
    """Takes from the environment each kind of key that no flag or file gives."""
    keys: dict[str, tuple[str, ...]] = {}
    for name, variables in KEY_VARIABLES.items():
        from_environment = [_read(variable) for variable in variables if variable in os.environ]
        keys[name] = getattr(settings.server, name) or tuple(from_environment[:1])
        if not keys[name] and (given := settings.blank_keys.get(name)):
            raise given.error(
                f"{given.spell(name)} has no value. Give the key there or in ${variables[0]}, or "
                "write [] for no key."
            )
    server = dataclasses.replace(
        settings.server, api_key=keys["api_key"], admin_api_key=keys["admin_api_key"]
    )
    has_own_flag = server.enable_sleep_mode or settings.process.profile.folder
    if server.admin_api_key and not (server.offers_lora_routes or has_own_flag):
        notice("--admin-api-key", "there is no administrative route without --enable-admin-routes")
    return dataclasses.replace(settings, server=server)


def without_keys(settings: ServeSettings) -> ServeSettings:
    server = dataclasses.replace(settings.server, api_key=(), admin_api_key=())
    return dataclasses.replace(settings, server=server)


def _read(variable: str) -> str:
    key = os.environ[variable]
    if not key.strip():
        raise SettingsError(f"${variable} is set but empty. Give it a key, or unset it.")
    return key
