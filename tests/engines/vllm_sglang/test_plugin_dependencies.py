"""unspool installs beside each host."""

import tomllib
from importlib.metadata import distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.engines.harness.servers import PYTHON, ROOT
from tests.support.needs import lacking


@pytest.mark.parametrize("host", ["vllm", "sglang"])
def test_a_version_of_each_dependency_suits_both(host):
    if not PYTHON.exists():
        lacking("vLLM and SGLang are not installed; .ci/engines does that")
    folders = [str(folder) for folder in PYTHON.parents[1].glob("lib/*/site-packages")]
    installed = {canonicalize_name(each.name): each for each in distributions(path=folders)}
    theirs = [each for each in map(Requirement, installed[host].requires) if not each.marker or each.marker.evaluate()]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    ours = {canonicalize_name(each.name): each.specifier for each in map(Requirement, project["dependencies"])}
    shared = {name: each.specifier for each in theirs if (name := canonicalize_name(each.name)) in ours}
    assert "tokenizers" in shared
    for name, specifier in shared.items():
        versions = [installed[name].version, *(bound.version for bound in specifier)]
        assert list((specifier & ours[name]).filter(versions)), name
