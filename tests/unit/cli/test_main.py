import subprocess
import sys

HEAVY_MODULES = ("pydantic", "rich", "yaml", "asyncio", "modelserver_serving")


def test_help_imports_nothing_heavy_and_shows_no_hidden_command():
    command = [sys.executable, "-X", "importtime", "-m", "modelserver_cli", "--help"]
    result = subprocess.run(command, capture_output=True, text=True)

    imports = result.stderr
    assert [module for module in HEAVY_MODULES if module in imports] == []
    command_lines = result.stdout.partition("Commands:\n")[2].splitlines()
    commands = [line.split()[0] for line in command_lines]
    assert commands == ["run", "pull", "deploy", "status", "rollout", "chat", "plan", "render", "cache"]
