"""The formats of strings that are enforced, as JSON Schema, pydantic and zod name them."""

KNOWN_TO_LLGUIDANCE = (
    *("date-time", "time", "date", "duration", "email"),
    *("hostname", "ipv4", "ipv6", "uuid", "uri"),
)

_HEX = "[0-9a-fA-F]"
_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?([zZ]|[+-]([01]\d|2[0-3]):[0-5]\d)"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
_GROUPS = f"({_GROUP}(:{_GROUP}){{0,2}})?"
_IPV6 = f"({_GROUP}(:{_GROUP}){{7}}|{_GROUPS}::{_GROUPS})"
_IPV4_INTERFACE = rf"{_IPV4}/(3[0-2]|[12]?\d)"
_IPV6_INTERFACE = rf"{_IPV6}/(12[0-8]|1[01]\d|[1-9]?\d)"
_WORD = "[a-zA-Z0-9]+"
_HOST = rf"({_WORD}(-{_WORD})*\.)*[a-zA-Z][a-zA-Z0-9]*"
_AFTER_SCHEME = rf"://({_HOST}|{_IPV4})(:[1-5]?\d{{1,4}})?([/?][\w.~!$&'()*+,;=:@/?%#-]*)?"
_IN_URI = rf"([\w.~!$&'()*+,;=:@-]|%{_HEX}{{2}})"
_URI = (
    rf"[a-zA-Z][a-zA-Z0-9+.-]*:(//({_HOST}|{_IPV4})?(:\d{{1,5}})?|{_IN_URI}+)(/{_IN_URI}*)*"
    rf"(\?({_IN_URI}|[/?])*)?(#({_IN_URI}|[/?])*)?"
)
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_DURATION = rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)"
_EMAIL = rf"[\w+-]+(\.[\w+-]+)*@({_WORD}(-{_WORD})*\.)+[a-zA-Z]{{2,}}"


def _ipv4_network() -> str:
    """No bit may be set past the prefix."""
    ways = [rf"{_IPV4}/32"]
    for bits in range(32):
        whole, partial = divmod(bits, 8)
        last = "|".join(map(str, range(0, 256, 256 >> partial)))
        ways.append(rf"({_OCTET}\.){{{whole}}}({last})(\.0){{{3 - whole}}}/{bits}")
    return "|".join(ways)


def _ipv6_network() -> str:
    ways = (f"({_GROUP}:){{1,{groups}}}:/{16 * groups}" for groups in range(1, 7))
    return "|".join(["::/0", f"{_IPV6}/128", *ways])


def _base64(last_two: str) -> str:
    letter = f"[A-Za-z0-9{last_two}]"
    return f"({letter}{{4}})*({letter}{{2}}==|{letter}{{3}}=)?"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


WEB_URL = f"https?{_AFTER_SCHEME}"
# Each matches as a whole. llguidance's own dates have a 29 February in every year, and a second 60.
PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "email": _EMAIL,
    "name-email": f"([a-zA-Z]+ )+<{_EMAIL}>|{_EMAIL}",
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    "url": f"[a-z]+{_AFTER_SCHEME}",
    "base64": _base64("+/"),
    "base64url": _base64("_-"),
    "fraction": r"-?\d+(/[1-9]\d*|\.\d+)?",
    "ipv4": _IPV4,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": f"{_IPV4_INTERFACE}|{_IPV6_INTERFACE}",
    "ipv4network": _ipv4_network(),
    "ipv6network": _ipv6_network(),
    "ipvanynetwork": f"{_ipv4_network()}|{_ipv6_network()}",
}
# For keys, where llguidance takes no format.
KEY_PATTERNS = PATTERNS | {"uri": PATTERNS["url"], "hostname": _HOST, "ipv6": _IPV6}
# For a string without quotes, which llguidance cannot write.
BARE_PATTERNS = KEY_PATTERNS | {"uri": _URI, "duration": _DURATION}
