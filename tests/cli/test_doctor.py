from tests.harness import build_backend_flags, find_free_port, run_rubricd
from tests.scripted import Model, Scripted


def list_findings(run, level):
    """Returns the findings at one level, each with its fix."""
    findings = run.stdout.replace("\n      Fix:", " Fix:").splitlines()
    return [line for line in findings if line.startswith(level)]


def test_a_valid_setup_passes(model):
    run = run_rubricd("doctor", *build_backend_flags(model))
    assert run.returncode == 0, run.stdout
    for expected in (
        "scripted",
        "32768",
        "thinking comes back parsed",
        "tool calls come back",
        "seccomp",
    ):
        assert any(expected in line for line in list_findings(run, "ok"))


def test_each_fault_is_found_on_its_own_replica_and_names_its_fix(tmp_path):
    unreachable_url = f"http://127.0.0.1:{find_free_port()}/v1"
    with (
        Scripted(reasoning_parser=False) as no_thinking,
        Scripted(tool_parser=False) as no_tools,
        Scripted(api_key="key") as needs_key,
        Scripted(dialect="0.18", models=[Model(max_model_len=8192)]) as old,
    ):
        urls = [no_thinking.url, no_tools.url, needs_key.url, old.url, unreachable_url]
        run = run_rubricd(
            "doctor",
            *(flag for url in urls for flag in ("--judge-url", url)),
            *("--rever-prompts", tmp_path, "--store", f"sqlite:///{tmp_path}/missing/x.db"),
        )
    assert run.returncode == 1
    for level, subject, fix in [
        ("FAIL", no_thinking.url, "--reasoning-parser qwen3"),
        ("FAIL", no_tools.url, "--enable-auto-tool-choice --tool-call-parser qwen3_coder"),
        ("FAIL", needs_key.url, "--api-key"),
        ("FAIL", unreachable_url, "start the server"),
        ("warn", old.url, "upgrade to vLLM 0.36"),
        ("warn", old.url, "--max-model-len 32768"),
        ("FAIL", "store", "--store"),
        ("FAIL", "prompts", "--rever-prompts"),
    ]:
        assert any(subject in line and fix in line for line in list_findings(run, level)), (
            run.stdout
        )


def test_a_running_frontend_is_asked_about_its_backends(service):
    run = run_rubricd("doctor", "--server", service.address)
    assert run.returncode == 0
    assert "points judge huatuo (default): scripted as huatuo" in run.stdout
