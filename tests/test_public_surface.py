"""No default or public name changes by accident, or without an upgrade note."""

from scripts import public_surface


def test_the_snapshot_is_current():
    differences = public_surface.read_snapshot().items() ^ public_surface.current_surface().items()
    assert not differences, f"if this is deliberate, run `make surface`: {sorted(differences)}"


def test_every_change_has_its_upgrade_note():
    assert not public_surface.unwritten_notes(), "say in docs/upgrading.md what users should do"


def test_a_change_or_a_removal_asks_for_a_note_and_an_addition_does_not(tmp_path):
    snapshot, notes = tmp_path / "surface.txt", tmp_path / "upgrading.md"
    notes.write_text("# Upgrading\n\n## 0.1.0\n\nThe first release.\n")
    surface = {"setting --seed": "default 0", "command top": "exists", "command top --once": "x"}
    public_surface.update(surface, snapshot, notes)
    public_surface.update(surface | {"setting --new": "default 1"}, snapshot, notes)
    assert public_surface.unwritten_notes(notes) == []

    public_surface.update({"setting --seed": "default 7"}, snapshot, notes)
    assert public_surface.unwritten_notes(notes) == [
        "setting --seed",
        "command top",
        "setting --new",
    ]
    assert "| default 0 | default 7 |" in notes.read_text().partition("## 0.1.0")[0]
    notes.write_text(notes.read_text().replace("TODO", "Pass it.", 1).replace("TODO", "", 1))
    assert public_surface.unwritten_notes(notes) == ["command top", "setting --new"]
