"""`make test-deploy` runs these. The first run installs about 1 GB of tools."""

import pytest

from tests.deploy.images import Builder


def pytest_configure(config):
    # The dashboards keep to the classic schema, which older Grafanas read too.
    config.addinivalue_line("filterwarnings", "ignore:Prefer using dashboardv2")


def pytest_collection_modifyitems(items):
    """Whichever test comes first pays for a download or a build."""
    for item in (item for item in items if item.path.parent.name == "deploy"):
        item.add_marker(pytest.mark.timeout(1200))


@pytest.fixture(scope="session")
def images(bubblewrap, tmp_path_factory):
    """Gives a target of the Dockerfile, replayed once."""
    return Builder(tmp_path_factory.mktemp("images"))
