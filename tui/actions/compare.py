"""Answering a turn again with another model or other settings, and keeping one of the two replies."""

from typing import Any

from tokenglass.configs import InputError, Settings, shell
from tokenglass.configs.flags import parse_words
from tokenglass.configs.origins import Origin
from tokenglass.configs.schema import DEFAULT, find
from tokenglass.engine.conversations.entry import Entry
from tokenglass.tui.actions.models import pick_model, settings_to_unset
from tokenglass.tui.screens.chat import ChatScreen
from tokenglass.tui.setting_values import format_value


async def compare(chat: ChatScreen, argument: str) -> None:
    """With no argument, compare the reply with its previous version, or else with a model from the picker."""
    session = chat.session
    session.require_idle()
    first = chat.target_message("assistant")
    versions = session.conversation.siblings(first)
    if argument:
        await _compare_with_new(chat, first, _changes(argument))
    elif len(versions) > 1:
        await _show(chat, first, versions[versions.index(first) - 1])
    else:
        model = await pick_model(chat)
        if model:
            await _compare_with_new(chat, first, {"model": model, "url": None})


def _changes(argument: str) -> dict[str, Any]:
    """The settings in `[MODEL] [FLAGS]`."""
    try:
        first_word, *other_words = shell.split(argument)
    except ValueError:
        raise InputError("a quote is not closed") from None
    if _is_setting(first_word):
        return parse_words([first_word, *other_words])
    return {"model": first_word, **parse_words(other_words)}


def _is_setting(word: str) -> bool:
    try:
        return word.startswith("-") or "=" in word or bool(find(word))
    except InputError:
        return False


async def _compare_with_new(chat: ChatScreen, first: Entry, changes: dict[str, Any]) -> None:
    """The chat goes on with the settings of the reply that is kept."""
    session = chat.session
    earlier = session.settings
    kept = await _show(chat, first, _other_settings(earlier, changes, first))
    if kept is first:
        await session.configure(earlier)
    else:
        if session.settings.comes_from("seed", Origin.COMPARED_REPLY):
            session.settings = session.settings.changed(seed=DEFAULT)
        values = ", ".join(f"{name} {format_value(getattr(session.settings, name))}" for name in changes)
        session.add_note(f"The chat goes on with {values}.")
    session.save()


def _other_settings(settings: Settings, changes: dict[str, Any], first: Entry) -> Settings:
    """The settings with the changes, and with the first reply's seed, so that nothing else sets the two apart."""
    if "url" in changes:
        changes = {"model": None, **changes}
    if "model" in changes:
        settings = settings.changed(dict.fromkeys(settings_to_unset(settings, changes["model"] or ""), DEFAULT))
    settings = settings.taking(changes, Origin.SET_COMMAND)
    seed = first.details.get("seed")
    if settings.seed in (None, -1) and "seed" not in changes and seed is not None:
        return settings.taking({"seed": seed}, Origin.COMPARED_REPLY)
    return settings


async def _show(chat: ChatScreen, first: Entry, second: Entry | Settings) -> Entry:
    """Open the page, and then turn to the reply that the user keeps, which is returned."""
    from tokenglass.tui.screens.compare import ComparePage

    chat.transcript.follow()
    conversation = chat.session.conversation
    earlier_head = conversation.head
    kept = await chat.app.push_screen_wait(ComparePage(chat.session, first, second)) or first
    conversation.head = earlier_head
    conversation.show_branch_with(kept.id)
    chat.session.save()
    return kept
