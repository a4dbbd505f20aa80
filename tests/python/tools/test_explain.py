import html.parser
import re
import shutil
import subprocess

import matplotlib.image
import pytest
import torch
import torch.nn.functional as F
from programs import native

import spotweld

pytestmark = pytest.mark.filterwarnings("ignore::spotweld.FallbackWarning")
HOSTILE = "</title></svg><img src=x onerror=alert(1)>\x1b[2J&amp;"


def mixed(x, w):
    hidden = (x @ w).relu()
    spectrum = torch.linalg.eigvals(hidden.diag_embed()).abs()
    return spectrum.softmax(-1), hidden.sort().values


def steps_of(explanation):
    return [step for part in explanation._account.parts for step in part.steps]


def test_the_text_tells_lines_work_obstacles_and_fallbacks():
    explanation = spotweld.explain(mixed, torch.randn(32, 48), torch.randn(48, 64))
    text = str(explanation)
    for expected in (
        r"^mixed: 1 compiled graph, [\d.]+ [um]s in kernels",
        r"contraction, \d+ lanes",
        r"test_explain.py:\d+  hidden = \(x @ w\).relu\(\)",
        r"not fused with \d, which feeds it: a sort runs one element at a time",
        r"not fused with \d, which feeds it: one runs in eager",
        r"Fell back to eager:\n  aten._?linalg_eig\w*.default \(.*test_explain.py:\d+\): ",
    ):
        assert re.search(expected, text), text
    (product,) = [step for step in steps_of(explanation) if step.name.startswith("dot")]
    has_relu = "max" in product.name  # Where the target transposes the product, the ReLU joins the transpose.
    assert product.flops == (2 * 48 + has_relu) * 32 * 64
    assert (product.bytes_read, product.bytes_written) == (4 * 48 * (32 + 64), 4 * 32 * 64)


def test_the_function_has_the_effects_of_one_call():
    def f(x, *, by):
        x.add_(by)
        return torch.rand(3)

    x = torch.zeros(3)
    spotweld.explain(f, x, by=2)
    after = torch.get_rng_state()
    assert x.tolist() == [2, 2, 2]
    torch.manual_seed(0)
    native(f)(x, by=2)
    assert torch.equal(torch.get_rng_state(), after)


def test_what_is_compiled_already_keeps_its_options():
    model, x = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 3), torch.nn.BatchNorm2d(16)).eval(), torch.ones(1, 3, 9, 9)
    compiled = native(model, freeze=True)
    compiled(x)
    for frozen in (compiled, spotweld.capture(model, (x,), freeze=True)):
        assert re.match(r"Sequential: (.|\n)* run once, on constants", str(spotweld.explain(frozen, x)))


def test_a_backward_pass_and_graph_breaks_are_graphs_of_their_own():
    def step(x):
        y = x.sin()
        torch._dynamo.graph_break()
        y.exp().sum().backward()

    with torch.enable_grad():
        assert "4 compiled graphs" in str(spotweld.explain(step, torch.ones(5, requires_grad=True)))


def test_a_whole_graph_in_eager_is_told_in_every_call():
    compiled = torch.compile(lambda x: torch.linalg.eigvals(x), backend="spotweld")
    compiled(torch.eye(4))
    text = str(spotweld.explain(compiled, torch.eye(4)))
    assert "nothing ran in a compiled graph" in text and "linalg_eig" in text


def test_what_cannot_be_explained(tmp_path):
    spotweld.capture(torch.relu, (torch.ones(2),)).save(tmp_path / "f.weld")
    with pytest.raises(spotweld.UnsupportedError, match="loaded program"):
        spotweld.explain(spotweld.load(tmp_path / "f.weld"), torch.ones(2))
    with pytest.raises(TypeError, match="not a int"):
        spotweld.explain(3)
    with pytest.raises(FileNotFoundError, match=r"page\.html"):
        spotweld.explain(torch.relu, torch.ones(2)).save(tmp_path / "missing" / "page.html")


class Elements(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.found, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.found.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.skipif(shutil.which("chromium") is None, reason="it needs chromium")
def test_the_page_in_a_browser(tmp_path):
    namespace = {"F": F}
    exec(compile("def f(x): return F.gelu(x @ x).sort().values", HOSTILE, "exec"), namespace)
    namespace["f"].__name__ = HOSTILE
    explanation = spotweld.explain(spotweld.capture(namespace["f"], (torch.ones(64, 64),)), torch.ones(64, 64))
    assert "\x1b" not in str(explanation)
    assert "<svg" in explanation._repr_html_()
    explanation.save(tmp_path / "page.html")

    browser = ["chromium", "--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={tmp_path}/profile"]
    browser += ["--host-resolver-rules=MAP * ~NOTFOUND", "--window-size=1000,900", f"--screenshot={tmp_path}/page.png"]
    done = subprocess.run([*browser, "--dump-dom", (tmp_path / "page.html").as_uri()], capture_output=True, text=True)
    page = Elements(done.stdout)
    tags = [tag for tag, _ in page.found]
    assert tags.count("svg") == 2 and tags.count("section") == len(steps_of(explanation))
    assert not {"img", "script", "link"} & set(tags)
    assert page.text.count(HOSTILE.replace("\x1b", r"\x1b")) >= 3
    anchors = {f"#{attributes['id']}" for _, attributes in page.found if "id" in attributes}
    assert {attributes["href"] for _, attributes in page.found if "href" in attributes} == anchors
    pixels = torch.from_numpy(matplotlib.image.imread(tmp_path / "page.png"))[..., :3]
    bars = (pixels - torch.tensor([0x2F, 0x7F, 0xD1]) / 255).abs().amax(-1) < 0.02
    assert bars.sum() > 1000
