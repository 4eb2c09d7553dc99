"""No front end shows or writes a secret of a URL or of `storage_options`, in any verb."""

import base64
import gzip
import inspect
import json
import os
import re
import traceback
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from web import Reply
from widget_page import Page, RefusedError, browse

import pytree_nb as pt
from pytree_nb._cli import main
from pytree_nb._magics.grammar import magics
from pytree_nb._server.pages import Pages
from pytree_nb.storage._source.source import resolve

SECRET = "hunter2"
OPTION, HEADERS = "storage_options", {"headers": {"Authorization": f"Bearer {SECRET}"}}
TYPED = {
    "sound": lambda url: url,
    "upper case": lambda url: url.replace("http", "HTTP"),
    "missing": lambda url: url.replace("m.h5", "none"),
    "denied": lambda url: url.replace("m.h5", "denied.pt"),
    "leading space": " {}".format,
    "quotes": '"{}"'.format,
    "pathlib": Path,
    "absolute": lambda url: Path(url).absolute(),
    "three slashes": lambda url: url.replace("//", "///"),
    "no colon": lambda url: url.replace("://", "//"),
    "no scheme": lambda url: url.removeprefix("http://"),
    "unknown scheme": lambda url: url.replace("http", "htp"),
    "slash in the password": lambda url: url.replace("@", f"/{SECRET}@"),
    "file": lambda url: url.replace("http", "file"),
    "bucket": lambda url: f"s3://{SECRET}@bucket/m.h5",
    "signed bucket": lambda url: f"s3://bucket/run?sig={SECRET}",
    "hub": lambda url: f"hf://org/model/m.h5?token={SECRET}",
}
CALLS = """
pt.average([x, x]); pt.browse(x); pt.browse(tree, x); pt.browse(pt.open(x), name=str(x))
pt.check(x); pt.check(tree, x); pt.combine(x, tree); pt.dequantize(x); pt.diff(x, tree)
pt.export(x, "exported"); pt.export(tree, x); pt.export(tree, "configured", config_from=x)
pt.diff(x, x); pt.history(x); pt.history([x]); pt.history([[x]]); pt.map(abs, x)
pt.open(x); pt.open(x)["w"]; pt.open(x)["none"]; pt.open(x).path; pt.open_run(x); pt.open_run([x])
pt.merge_lora(x, x); pt.open_run([x]).log(); pt.open_run([x]).history(); pt.browse(pt.open_run([x]))
pt.spectrum(x); pt.spectrum(tree, base=x); pt.diff(tree, tree, axis=0, labels=x)
pt.extract_lora(x, tree, "lora", rank=1); pt.extract_lora(tree, tree, x, rank=1)
pt.partition(x, "w"); pt.plan(x, tree); pt.remap(x, {"w": "v"}); pt.remap(tree, str(x))
pt.restore(x); pt.restore(x, {"v": 1}); pt.report(x, "a.html"); pt.report(tree, "b.html", x)
pt.report(tree, x); pt.report(pt.open_run([x]), "c.html"); pt.save(tree, x); pt.save(x, "copy.h5")
pt.select(x, "w"); pt.show(x); pt.show(pt.open(x)); pt.stats(x); pt.verify(x)
pt.Store(x).save(tree); pt.Store("run").save(pt.open(x)); pt.Store("run").open(x)
"""
CALLS = re.split(r"; |\n", CALLS.strip())
SHAPES = ["{0}", "{0} {0}", "m.h5 {0}", "{0} out.h5", "{0} out", "m.h5 --where {0}"]


@pytest.fixture
def url(nb, site, hub, monkeypatch):
    """It opens only with its secrets. Buckets and the Hub are on loopback too."""
    monkeypatch.setenv("PYTREE_NB_CACHE", os.path.abspath("cache"))
    cloud = {"ENDPOINT_URL": site.url, "ACCESS_KEY_ID": "id", "SECRET_ACCESS_KEY": SECRET}
    for name, value in cloud.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    pt.save({"w": np.eye(2)}, "m.h5")
    site.files["m.h5"] = Path("m.h5").read_bytes()

    def guard(request, _):
        if "denied" in request.path or SECRET not in request.query:
            return Reply(403, f"{request}".encode())

    site.fault = guard
    return site.url.replace("//", f"//{SECRET}:{SECRET}@") + f"/m.h5?sig={SECRET}#{SECRET}"


def all_of_page(widget):
    """All that the page gets, as a user looks round and fills in each form."""
    page = Page(widget)
    source = page.measured()["overview"]["location"] or "m.h5"
    for op, args in [("leaf", {"path": "w"}), ("about", {}), ("steps", {}), ("refresh", {})]:
        page.ask(op, **args)
    for form in forms(source):
        send(page, form)
    return f"{widget!r} {widget.get_state()} {page.messages}"


def forms(text):
    yield {"kind": "compare", "other": text}
    yield {"kind": "map", "expression": "-x", "into": "out"}
    yield {"kind": "restore", "source": text, "into": "out"}
    yield {"kind": "save", "path": text}


def send(page, form):
    for stage in ("line", "preview", "apply"):
        with suppress(RefusedError):
            page.act(stage=stage, **form)


def outcome(call, **names):
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            result = eval(call, {"pt": pt, "tree": {"w": np.ones((2, 2))}, **names})
        except Exception as error:
            result = "".join(traceback.format_exception(error))
    if isinstance(result, pt.Browser):
        result, _ = all_of_page(result), result.close()
    views = [getattr(result, x)() for x in ("_repr_html_", "records") if hasattr(type(result), x)]
    return f"{result!r} {views} {[str(x.message) for x in caught]}"


def from_python(x):
    for call in CALLS:
        yield call, outcome(call, x=x)
    for name in pt.__all__:
        if inspect.isfunction(verb := getattr(pt, name)) and OPTION in (verb.__kwdefaults__ or ()):
            call = next(x for x in CALLS if x.startswith(f"pt.{name}("))
            yield call, outcome(f"{call[:-1]}, {OPTION}=options)", x=x, options=HEADERS)


def from_magics(nb, x):
    nb["x"] = x
    lines = [f"{verb} {shape.format('x')}" for verb in magics() for shape in SHAPES]
    lines += [x, f"'{x}'", f"show ('{x}' + 1)", f"browse (pt.open('{x}'))", f"show --{x}"]
    lines += [f"watch params '{x}'", "map abs x", "remap x --rules x", "restore x --like params"]
    lines += ["export params made --config-from x"]
    for line in lines:
        cell = nb.attempt(f"%pytree {line}")
        yield line, f"{cell.text} {cell.stderr} {cell.displayed}"


def from_command(capsys, x, taken_port):
    with suppress(SystemExit):
        main(["--help"])
    verbs = re.findall(r"(?m)^    (\w+) ", capsys.readouterr().out)
    assert {"show", "report"} < set(verbs)
    more = {"browse": ["--port", taken_port], "report": ["-o", "d.html"]}
    lines = [[x], ["show", x], ["report", "m.h5", "-o", x], ["show", "m.h5", "--rules", x]]
    for verb in verbs:
        for operands in ([x], [x, f"{verb}.h5"], ["m.h5", x]):
            lines.append([verb, *operands, "--json", *more.get(verb, [])])
    for line in lines:
        with suppress(SystemExit):
            main(line)
        yield line, "".join(capsys.readouterr())


def from_forms(nb, x):
    page = browse(nb, "params")
    for form in forms(x):
        send(page, form)
    yield "forms", all_of_page(nb["widget"]) + str(page.messages)


def from_disk():
    for file in Path().rglob("*"):
        data = file.read_bytes().decode("latin-1") if file.is_file() else ""
        if packed := re.search(r'id="data"[^>]*>([^<]+)<', data):  # a report's contents
            data += gzip.decompress(base64.b64decode(packed[1])).decode()
        assert packed or file.suffix != ".html"
        yield file, f"{file} {data}"


@pytest.mark.slow
@pytest.mark.parametrize("how", TYPED)
def test_no_verb_of_any_front_end_gives_a_secret_away(nb, url, site, capsys, how):
    x = TYPED[how](url)
    found = [
        *from_python(x),
        *from_magics(nb, x),
        *from_command(capsys, str(x), site.url.rpartition(":")[2]),
        *from_forms(nb, str(x)),
        *from_disk(),
    ]
    leaks = [(what, re.findall(f".{{0,80}}{SECRET}.{{0,40}}", text)[:1]) for what, text in found]
    assert [x for x in leaks if x[1]] == []
    assert os.path.exists("a.html") == (how in ("sound", "upper case"))


def test_the_served_page_gets_no_secret(url):
    pages = Pages([resolve(url), resolve("m.h5")])
    opened = pages.open()
    asked = {"about": {}, "leaf": {"path": "w"}, "compare": {}, "expression": {"path": "w"}}
    replies = [pages.answer({"page": opened["page"], "op": k, "args": x}) for k, x in asked.items()]
    assert replies[-1] == {"expression": 'pt.open(url)["w"]'}
    assert SECRET not in str([opened, replies])


@pytest.mark.parametrize("source", ["url", "(pt.open_run([url]))"])
def test_the_lines_for_pasting_run_without_showing_a_secret(nb, url, site, source):
    nb["url"], nb["_with_secrets"] = url, "mine"
    page = browse(nb, source)
    nb.run("del url")
    location = page.measured()["overview"]["location"]
    assert location == f"{site.url}/m.h5"
    nb.run("leaf = np.asarray(" + page.ask("expression", path="w")["expression"] + ")")
    nb.run(
        page.act("restore", source=location, into="pressed")["line"].replace("pressed", "pasted")
    )
    nb.run(page.act("map", "line", expression="-x", into="mapped")["line"])
    nb.run(page.act("save", "line", path="copy.h5")["line"])
    found = [nb["leaf"], nb["pressed"]["w"], nb["pasted"]["w"], -nb["mapped"]["w"]]
    np.testing.assert_array_equal([*found, pt.restore("copy.h5")["w"]], [np.eye(2)] * 5)
    assert nb["_with_secrets"] == "mine"


def test_urls_that_differ_only_in_their_secrets_stay_apart(nb, site):
    versions = {}
    for n in (1, 2):
        pt.save({"w": np.full(2, n)}, "m.h5", overwrite=True)
        versions[f"version={n}"] = Path("m.h5").read_bytes()
    site.fault = lambda request, _: site.file(request, versions[request.query])
    page = browse(nb, f"'{site.url}/m.h5?version=2'")
    line = page.act("compare", "line", other=f"{site.url}/m.h5?version=1")["line"]
    assert "version" not in line
    assert nb.run(line).value.changed["w"].rel_l2 == 1


def test_a_form_gives_no_credentials_to_a_url_that_only_starts_as_the_browsed_one(nb, site):
    pt.save({"w": np.eye(2)}, "m.h5")
    site.files["m.h5"] = site.files["m.h5-public/m.h5"] = Path("m.h5").read_bytes()
    seen = set()
    site.fault = lambda request, _: seen.add(("public" in request.path, SECRET in str(request)))
    page = Page(pt.browse(f"{site.url}/m.h5", storage_options=HEADERS, actions=True))
    page.act("compare", other=f"{site.url}/m.h5-public/m.h5")
    assert seen == {(False, True), (True, False)}
    seen.clear()
    page.act("restore", source=f"{site.url}/m.h5", into="again")
    assert (False, True) in seen and (False, False) not in seen


def test_a_folder_whose_name_looks_like_a_url_is_a_path(nb):
    Path("12:30@lab").mkdir()
    pt.Store("12:30@lab/run").save({"w": np.ones(2)}, 5)
    os.rename("12:30@lab", "s3:")
    assert list(pt.open("./s3:/run@5")) == ["w"]
    with pytest.raises(pt.CheckpointError, match="lost a slash"):
        pt.open("s3:/run@5")


@pytest.mark.recent
def test_a_buckets_errors_repeat_no_secret_of_its_options(site):
    site.fault = lambda *_: Reply(403)
    key_file = json.dumps({"private_key": SECRET}, indent=2)
    keys = {"access_key_id": "id", "secret_access_key": SECRET}
    for scheme, options in [
        ("s3", {"endpoint": site.url.replace("//", f"//me:{SECRET}@"), **keys}),
        ("gs", {"base_url": site.url, "service_account": key_file}),  # its text, not its path
    ]:
        with pytest.raises(pt.CheckpointError, match=r"denied|service account") as raised:
            pt.open(f"{scheme}://bucket/m.h5", storage_options=options)
        assert SECRET not in "".join(traceback.format_exception(raised.value))
