import functools

import pytest

from tests.models.towers.running import reference
from tests.vision_checkpoints import save_vision_model


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A family's tiny checkpoint, which no test may change."""

    @functools.cache
    def save(family):
        return save_vision_model(reference(family), family, tmp_path_factory.mktemp(family))

    return save
