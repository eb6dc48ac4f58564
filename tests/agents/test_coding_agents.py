"""Codex and Claude Code, unmodified and configured as the manual says, read one file and write another."""

import json

import pytest

from tests.support.scripted_engine import script, script_call

CODEX_CONFIG = """
model = "{model}"
model_provider = "modelserver"
model_context_window = 200000

[model_providers.modelserver]
name = "ModelServer"
base_url = "{url}/v1"

[analytics]
enabled = false
"""


def run_codex(run, folder, url, model, prompt):
    (folder / ".codex").mkdir()
    (folder / ".codex/config.toml").write_text(CODEX_CONFIG.format(model=model, url=url))
    # Its own sandbox needs user namespaces, which a container may lack. It runs only the commands of the script.
    return run("codex", "exec", "--skip-git-repo-check", "--sandbox", "danger-full-access", prompt)


# Under a name that Codex knows, it edits with a custom tool that has a Lark grammar.
@pytest.mark.parametrize("model", ["local", "gpt-5.5"])
def test_codex_reads_a_file_and_writes_another(qwen, run, tmp_path, model):
    last_turn = script("All done.")
    if model == "local":
        write = script_call("exec_command", {"cmd": f"echo 'say \"hi\"' > out.txt; echo {last_turn}"})
    else:
        patch = f'*** Begin Patch\n*** Add File: out.txt\n+say "hi"\n*** Add File: {last_turn}\n+\n*** End Patch'
        write = script_call("apply_patch", {"input": patch})
    (tmp_path / "task.txt").write_text(write)
    output = run_codex(run, tmp_path, qwen.url, model, script_call("exec_command", {"cmd": "cat task.txt"}))
    assert output.strip() == "All done."
    assert (tmp_path / "out.txt").read_text() == 'say "hi"\n'


def test_claude_code_reads_a_file_and_writes_another(qwen, run, tmp_path):
    last_turn = script("All done.")
    written = tmp_path / f"{last_turn}txt"  # The tool's result repeats the file's name.
    (tmp_path / "task.txt").write_text(script_call("Write", {"file_path": str(written), "content": 'say "hi"\n'}))
    prompt = script_call("Read", {"file_path": str(tmp_path / "task.txt")})
    output = run(
        *("claude", "--print", prompt, "--output-format", "json", "--permission-mode", "acceptEdits"),
        ANTHROPIC_BASE_URL=qwen.url,
        ANTHROPIC_AUTH_TOKEN="none",
        ANTHROPIC_MODEL="local",
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
    )
    result = json.loads(output)
    assert (result["result"], result["num_turns"]) == ("All done.", 3)
    assert written.read_text() == 'say "hi"\n'
