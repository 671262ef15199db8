"""Every public template on a tiny model: a required call is valid, and no check of its tools fails."""

from support.calling import assert_a_forced_call
from support.templates import model_for
from tokenglass.diagnostics.doctor.runner import examine
from tokenglass.engine import Engine


def test_every_public_template(templates, tmp_path):
    with Engine(threads=1, context=8192, seed=1) as engine:
        for name, source in templates.items():
            model = model_for(source, tmp_path / f"{name}.gguf")
            assert_a_forced_call(engine, model)
            checks = ["tools.offered", "tools.history", "tools.encoding"]
            results = examine(engine, engine.settings.changed(model=model), checks)
            assert [each.summary for each in results if each.status == "fail" or each.could_not_finish] == [], name
