"""The flags after /doctor, against those of `tokenglass doctor`."""

import typer

from tokenglass.cli import doctor
from tokenglass.configs import SPECS
from tokenglass.tui.doctor_options import _COMMAND_LINE_ONLY, _FLAGS_WITH_VALUE, _QUICK


def test_every_flag_of_the_command_is_taken_or_refused():
    app = typer.Typer(add_completion=False)
    app.command()(doctor.command)
    of_settings = {flag for spec in SPECS.values() for flag in spec.flags}
    options = [option for option in typer.main.get_command(app).params if of_settings.isdisjoint(option.opts)]
    flags = {option.opts[0] for option in options} - {"--config", "--preset"}  # every command with settings has these
    assert flags == {*_COMMAND_LINE_ONLY, *_FLAGS_WITH_VALUE, *_QUICK} - {"quick"}
