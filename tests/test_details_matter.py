"""Each numbered detail is in the code, in docs/details.md, and in a test that fails when it is taken out."""

import ast
import inspect
import re

import pytest
import test_details
from lib.ablation.mistakes import MISTAKES, with_mistake
from toys import ROOT, policy, reward

SOURCES = {trainer: inspect.getsource(trainer) for trainer in (reward, policy)}
TESTS = {int(name.split("_")[1]): test for name, test in vars(test_details).items() if name.startswith("test_")}


REFRESH = "PYTHONPATH=benchmark python tests/test_details_matter.py"
PAGE = ROOT / "docs/details.md"
LINK = re.compile(r"(\[`([\w.]+)`\]\(\.\./(lm_human\S+\.py))#L\d+\)")


def definition(name, path):
    node = ast.parse((ROOT / path).read_text())
    for part in name.split("."):
        (node,) = [child for child in node.body if getattr(child, "name", None) == part]
    return node


def with_current_links(page):
    return LINK.sub(lambda link: f"{link[1]}#L{definition(link[2], link[3]).lineno})", page)


def test_code_page_and_tests_number_the_details_alike():
    page = PAGE.read_text()
    in_code = {int(number) for source in SOURCES.values() for number in re.findall(r"# Detail (\d+):", source)}
    sections = re.findall(r"^### (\d+)\. (.*?)(?=^##|\Z)", page, re.M | re.S)
    assert sorted(int(number) for number, _ in sections) == sorted(in_code) == list(TESTS) == list(MISTAKES)
    assert page.startswith(f"# The {len(sections)} implementation details")
    for number, text in sections:
        assert ("github.com/openai/lm-human-preferences/blob/cbfd210" in text) == (int(number) <= 29)
        _, name, path = LINK.search(text).groups()
        assert ("_accelerate" in path) == (int(number) == 14 or int(number) >= 30)
        node, lines = definition(name, path), (ROOT / path).read_text().split("\n")
        assert any(f"# Detail {number}:" in line for line in lines[node.lineno : node.end_lineno])
        shown = [line.strip() for line in re.search(r"```python\n(.*?)\n```", text, re.S)[1].split("\n")]
        code = iter(line.partition("  # ")[0].strip() for line in lines[node.lineno : node.end_lineno])
        assert all(line in code for line in shown), f"detail {number} shows code that has changed"
    assert page == with_current_links(page), f"the page's links are out of date: run {REFRESH}"


@pytest.mark.slow
@pytest.mark.parametrize("number", MISTAKES)
def test_its_test_fails_without_the_detail(number, request, toy):
    test, intact = TESTS[number], {trainer: dict(vars(trainer)) for trainer in SOURCES}
    try:
        for trainer, source in with_mistake(number, SOURCES).items():
            exec(source, vars(trainer))
        with pytest.raises(AssertionError):
            test(*map(request.getfixturevalue, inspect.signature(test).parameters))
    finally:
        for trainer, names in intact.items():
            vars(trainer).update(names)


if __name__ == "__main__":
    PAGE.write_text(with_current_links(PAGE.read_text()))
