import os
import subprocess
import sys


def log_of(code, **environment):
    setup = (
        "import logging; from ebbtide.io.logs import configure_logging; "
        "log = logging.getLogger('ebbtide.x'); configure_logging(); configure_logging(); "
    )
    result = subprocess.run(
        [sys.executable, "-c", setup + code],
        capture_output=True,
        text=True,
        env=os.environ | environment,
        check=True,
    )
    return result.stderr.splitlines()


def test_a_record_is_one_line_whatever_a_user_put_in_it():
    (line,) = log_of(r"log.info('prompt %s', 'é\nERROR forged\x1b[2J'); log.debug('hidden')")
    assert line.startswith("INFO ")
    assert line.endswith(r"prompt é\nERROR forged\x1b[2J")


def test_a_traceback_says_where_and_what_but_quotes_no_data():
    lines = log_of(
        "\ntry:\n try: int('dia' + 'ry')"
        "\n except ValueError as error: raise KeyError('dia' + 'ry') from error"
        "\nexcept KeyError: log.exception('failed')"
    )
    assert [line for line in lines if line.endswith("Error")] == ["ValueError", "KeyError"]
    assert any(line.startswith("  File ") for line in lines)
    assert "diary" not in "".join(lines)


def test_the_environment_sets_the_level():
    (line,) = log_of("log.info('a'); log.error('b')", EBBTIDE_LOG_LEVEL="error")
    assert line.endswith(" b")


def test_a_program_with_its_own_logging_gets_each_record_once():
    assert log_of("logging.basicConfig(format='%(message)s'); log.info('a')") == ["a"]
