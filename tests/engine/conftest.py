from types import SimpleNamespace

import pytest

from tests.support.targets import save_drafter, save_target


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    model = save_target(folder / "target")
    return SimpleNamespace(model=model, target=folder / "target", drafter=save_drafter(folder / "drafter"))
