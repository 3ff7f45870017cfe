"""The shortcut reference, for the Help menu and docs/shortcuts.md."""

from haibal_gui.ui.app.actions import MACOS_SHORTCUTS, MENUS, list_actions

GESTURES = (
    ("Tab, double-click, or just type", "Quick Drop. The new node is wired after the selected one"),
    ("Left, Right", "Move the selection along wires. With Shift, add to the selection"),
    ("Up, Down", "Select the nearest node in that direction"),
    ("Alt+arrows", "Move the selection by one grid step"),
    ("Enter", "Open a subnet, or edit a name or a note"),
    ("Esc", "Cancel a drag, deselect, or leave a subnet. From a panel, go back to the canvas"),
    ("Drag from a port", "Wire it. Release on empty canvas for Quick Drop"),
    ("Drag a wire's end", "Move it to another port. Release on empty canvas to remove it"),
    ("Drop a node on a wire", "Splice it in"),
    ("Drag on empty canvas", "Select a rectangle. With Shift or Ctrl, add to the selection"),
    ("Alt+drag", "Move without snapping or splicing"),
    ("Wheel, two fingers, middle or Space+drag", "Pan. Shift+wheel goes sideways"),
    ("Ctrl+wheel, pinch", "Zoom about the pointer"),
)


def build_shortcuts_page() -> str:
    """Return the content of docs/shortcuts.md."""
    lines = ["# Shortcuts", "", "On a Mac, Ctrl is Cmd, except for keys that the system reserves:"]
    lines += ["", "| Keys | On a Mac |", "|---|---|"]
    for keys, mac_keys in MACOS_SHORTCUTS.items():
        lines.append(f"| {keys} | {mac_keys.replace('Ctrl', 'Cmd').replace('Meta', 'Control')} |")
    lines += ["", "## On the canvas", "", "| Keys or gesture | Does |", "|---|---|"]
    lines += [f"| {keys} | {description} |" for keys, description in GESTURES]
    for menu in MENUS:
        lines += ["", f"## {menu.title.replace('&', '')}", ""]
        lines += ["| Keys | Command | Does |", "|---|---|---|"]
        for action in filter(lambda action: action.shortcuts, list_actions(menu)):
            lines.append(
                f"| {action.shortcuts.replace('; ', ' or ')} | {action.title} | {action.tip} |"
            )
    return "\n".join(lines) + "\n"
