"""Codex, Claude Code, opencode and the Vercel AI SDK, each through a tool loop on a scripted engine.

The three agents also read files until they have filled the context twice, set up as docs/clients.md says.

    python -m tests.clients.agents [WORD ...]

It installs them from npm, then enters a network namespace that has only loopback, so it needs Linux, with `unshare`
and `ip`. Each run has an empty home and a dummy key. With words, only the runs whose titles have them all are made.
"""

import argparse
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import unspool
from tests.clients.scripted import Turn, scripted_server
from tests.support.episodes import check_export
from tests.support.real_templates import model_of, package_templates
from tests.support.serving import fetch
from tests.support.vocabularies import GRANITE, vocabulary_of

PACKAGES = ["@openai/codex", "@anthropic-ai/claude-code", "opencode-ai"]
PACKAGES += ["ai", "@ai-sdk/openai", "@ai-sdk/anthropic", "zod"]
# It refuses a system message that is not the first, and has reasoning.
STRICT_TEMPLATE = "qwen3_5_think.jinja"
SECONDS = 300
TRAINERS_KEY = "trainer"

TASK, ANSWER = "Do the task.", "The task is done."
REMARK, THOUGHT = "One moment, please.", "A tool will tell."
# A run's folder has this in `secret.txt`, so it is in a prompt only if a tool has run.
SECRET = "periwinkle-4821"
# A call longer than the server's hold, so that the client has its start when it breaks off.
PADDING = "and so on " * 100
# A context that the agents' own prompts fill by a third or more, and what they read to overflow it.
CONTEXT, READS = 32768, 30
NOTES = "".join(f"Note {number}: the harbour's tide table lists {number * 37} crossings.\n" for number in range(140))
ASKS_FOR_SUMMARY = re.compile(r"(create|update) (a|the)[a-z ]* summary", re.IGNORECASE)
LOOK, TOUCH = "cat secret.txt", f"touch broken # {PADDING}"


class Step(NamedTuple):
    """What the model writes, and what the next prompt must then hold."""

    turn: Turn
    result: str


class Run(NamedTuple):
    """`command` takes the server's URL, a home and the context's length, and gives the arguments and environment.

    A client that `gives_up` ends its turn at the last step, and does not ask for the answer.
    A run that `overflows` repeats its one step until the context has been filled twice.
    """

    title: str
    command: Callable
    steps: list[Step]
    gives_up: bool = False
    returns_reasoning: bool = True
    overflows: bool = False
    in_episode: bool = False


def call(name, result=SECRET, **arguments):
    return Step(Turn(REMARK, [(name, arguments)], THOUGHT), result)


def broken(name, reason="stop", **arguments):
    return Step(Turn(calls=[(name, arguments)], breaks_off=reason), "")


def codex(model):
    def command(url, home, context):
        (home / ".codex").mkdir()
        (home / ".codex/config.toml").write_text(
            f'model = "{model}"\nmodel_provider = "unspool"\ncheck_for_update_on_startup = false\n'
            f"model_context_window = {context}\n"
            "analytics.enabled = false\nfeedback.enabled = false\n"
            f'[model_providers.unspool]\nname = "unspool"\nbase_url = "{url}/v1"\nenv_key = "UNSPOOL_API_KEY"\n'
            "stream_max_retries = 0\nrequest_max_retries = 0\n"
            '[mcp_servers.demo]\ncommand = "mcp-server.mjs"\nrequired = true\n'
        )
        return ["codex", "exec", "--skip-git-repo-check", "-s", "workspace-write", TASK], {"UNSPOOL_API_KEY": "dummy"}

    return command


def claude(url, home, context):
    off = ["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING"]
    environment = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "dummy", "ANTHROPIC_MODEL": "local"}
    environment |= dict.fromkeys([*off, "DISABLE_AUTOUPDATER"], "1") | {"CLAUDE_CODE_MAX_RETRIES": "0"}
    servers = json.dumps({"mcpServers": {"demo": {"command": "mcp-server.mjs"}}})
    allowed = ["Bash(cat:*)", "Bash(touch:*)", "mcp__demo__secret"]
    return ["claude", "-p", TASK, "--mcp-config", servers, "--allowedTools", *allowed], environment


def opencode(package):
    def command(url, home, context):
        provider = {"npm": package, "options": {"baseURL": f"{url}/v1", "apiKey": "dummy"}}
        provider["models"] = {"local": {"tool_call": True, "limit": {"context": context, "output": 4096}}}
        config = {"model": "unspool/local", "provider": {"unspool": provider}, "enabled_providers": ["unspool"]}
        config["tool_output"] = {"max_bytes": 10000}
        (home / "opencode.json").write_text(json.dumps({**config, "share": "disabled"}))
        off = [f"OPENCODE_DISABLE_{what}" for what in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")]
        return ["opencode", "run", TASK], {"OPENCODE_CONFIG": str(home / "opencode.json"), **dict.fromkeys(off, "1")}

    return command


def ai_sdk(protocol, mode):
    return lambda url, home, context: (["ai-sdk.mjs", f"{url}/v1", protocol, mode, TASK], {})


PATCH = '*** Begin Patch\n*** Add File: {}\n+a "quoted" line\n*** End Patch\n'
EXEC = 'text(await tools.exec_command({{cmd: "{}"}})) // '
MCP_CALL = call("mcp__demo__secret")
BASH = [broken("bash", description="Touch", command=TOUCH), call("bash", description="Look", command=LOOK)]
SHELL = [broken("shell", command=TOUCH), call("shell", command=LOOK)]
OPENCODE_PACKAGES = {
    "chat": "@ai-sdk/openai-compatible",
    "messages": "@ai-sdk/anthropic",
    "responses": "@ai-sdk/openai",
}
READ = "cat {files} # {number}"
RUNS = [
    Run("codex", codex("local"), [broken("exec_command", cmd=TOUCH), call("exec_command", cmd=LOOK), MCP_CALL]),
    Run(
        "codex apply_patch tool_search",
        codex("gpt-5.5"),
        [
            broken("apply_patch", input=PATCH.format("broken") + PADDING),
            call("apply_patch", "A new.txt", input=PATCH.format("new.txt")),
            call("exec_command", 'A "QUOTED" LINE', cmd="tr a-z A-Z < new.txt"),
            call("tool_search", '"name": "mcp__demo__secret"', query="secret"),
            MCP_CALL,
        ],
    ),
    # Under this name its tools come as an input item, and it runs commands from JavaScript, in a custom tool.
    Run(
        "codex additional_tools",
        codex("gpt-5.6-terra"),
        [broken("exec", input=EXEC.format("touch broken") + PADDING), call("exec", input=EXEC.format(LOOK))],
    ),
    Run(
        "claude",
        claude,
        [
            broken("Bash", command=TOUCH),
            broken("Bash", "length", command=TOUCH),
            call("Bash", command=LOOK),
            call("ToolSearch", '"name": "mcp__demo__secret"', query="select:mcp__demo__secret"),
            MCP_CALL,
        ],
    ),
    Run("opencode chat", opencode("@ai-sdk/openai-compatible"), BASH),
    Run("opencode messages", opencode("@ai-sdk/anthropic"), BASH),
    # It drops a call whose status is "incomplete", and so has nothing to tell the model.
    Run("opencode responses", opencode("@ai-sdk/openai"), BASH[::-1], gives_up=True),
    Run(
        "codex episode", codex("local"), [call("exec_command", cmd=f"{LOOK} # {n}") for n in range(10)], in_episode=True
    ),
    Run("claude episode", claude, [call("Bash", command=f"{LOOK} # {n}") for n in range(10)], in_episode=True),
    Run("codex overflow", codex("local"), [call("exec_command", cmd=READ)], overflows=True),
    Run("claude overflow", claude, [call("Bash", command=READ)], overflows=True),
    *(
        Run(
            f"opencode {protocol} overflow",
            opencode(package),
            [call("bash", description="Read", command=READ)],
            overflows=True,
        )
        for protocol, package in OPENCODE_PACKAGES.items()
    ),
    *(
        # Its provider for OpenAI reads no reasoning in Chat Completions.
        Run(f"ai-sdk {protocol} {mode}", ai_sdk(protocol, mode), steps, returns_reasoning=protocol != "chat")
        for protocol in ("chat", "responses", "messages")
        for mode, steps in (("streamed", SHELL), ("whole", SHELL[1:]))
    ),
]


def launch(run, url, engine, folder, programs, context):
    """Run the client in a new home and a new working folder. Returns its exit status and its output."""
    home, work = folder / "home", folder / "work"
    home.mkdir(parents=True)
    work.mkdir()
    (work / "secret.txt").write_text(SECRET)
    (work / "notes.txt").write_text(NOTES)
    command, environment = run.command(url, home, context)
    environment |= {"HOME": str(home), "PATH": f"{programs}:{os.environ['PATH']}", "DO_NOT_TRACK": "1"}
    status, output = execute(command, environment, work)
    (folder / "prompts.txt").write_text("\n\n==========\n\n".join(engine.prompts))
    return status, output


def overflow_faults(run, url, engine, folder, programs):
    """What went wrong in a run that the client can finish only by compacting its history."""
    [(name, arguments)] = run.steps[0].turn.calls
    reads, summaries = [], []

    def script(prompt):
        if ASKS_FOR_SUMMARY.search(prompt[-8000:]):
            summaries.append(prompt)
            return Turn("<summary>Some notes were read, and more are to be.</summary>")
        if f'"name": "{name}"' not in prompt:
            return Turn("A title")
        if len(reads) == READS:
            return Turn(ANSWER)
        reads.append(prompt)
        # Some results are a third of the context. The calls differ, or a client may take them for a loop.
        blanks = {"files": "notes.txt " * (1 if len(reads) % 9 else 5), "number": len(reads)}
        return Turn(calls=[(name, {key: value.format(**blanks) for key, value in arguments.items()})])

    engine.play(script, CONTEXT)
    status, output = launch(run, url, engine, folder, programs, CONTEXT)
    if status or ANSWER not in output:
        yield f"After {len(reads)} reads and {len(summaries)} summaries it ended with {status}:\n{output[-1000:]}"
    elif not summaries:
        yield "It never asked for a summary, so the context was not filled."


def faults(run, url, engine, folder, programs):
    """What went wrong in one run."""
    prompts = []

    def script(prompt):
        if f'"name": "{run.steps[0].turn.calls[0][0]}"' not in prompt:
            return Turn("A title")  # a request on the side, without tools
        prompts.append(prompt)
        return run.steps[len(prompts) - 1].turn if len(prompts) <= len(run.steps) else Turn(ANSWER)

    engine.play(script)
    status, output = launch(run, url, engine, folder, programs, 2**18)
    if status or not (ANSWER in output or run.gives_up):
        yield f"It ended with {status}, and printed:\n{output[-2000:]}"
    if len(prompts) != (turns := len(run.steps) + (not run.gives_up)):
        yield f"It asked for {len(prompts)} turns, and not {turns}."
    if (folder / "work/broken").exists():
        yield "It ran a call that broke off."
    for step, before, after in zip(run.steps, prompts, prompts[1:], strict=False):
        thought = step.turn.reasoning if engine.shows_reasoning and run.returns_reasoning else ""
        for text in filter(None, (step.result, step.turn.content, thought)):
            if after.count(text) <= before.count(text):
                yield f"{text!r} did not reach the next prompt, which ends:\n{after[-1000:]}"


def episode_faults(run, url, engine, folder, programs):
    """What went wrong in a run that is to be one sequence of exact ids. A request on the side is one of its own."""
    episode = f"{url}/episodes/{folder.name}"
    yield from faults(run, episode, engine, folder, programs)
    export = json.loads(fetch(episode, headers={"x-api-key": TRAINERS_KEY})[1])
    check_export(export, engine.generations)
    if len(run.steps) + 1 not in (lengths := [len(sequence["turns"]) for sequence in export["sequences"]]):
        yield f"Its sequences have {lengths} turns, and branch for {[turn['branch'] for turn in export['turns']]}."


def execute(command, environment, folder):
    """The exit status and the output. Whatever the client has started ends with it."""
    with tempfile.TemporaryFile("w+") as log:
        pipes = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        with subprocess.Popen(command, env=environment, cwd=folder, start_new_session=True, **pipes) as process:
            try:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(SECONDS)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        return process.returncode, log.read()


def install(folder):
    """Fetches all that the runs need, while there is a network."""
    if not (folder / "node_modules").exists():
        subprocess.run(["npm", "install", "--no-audit", "--no-fund", "--prefix", folder, *PACKAGES], check=True)
    for package in PACKAGES:
        print(package, json.loads((folder / "node_modules" / package / "package.json").read_text())["version"])
    for program in Path(__file__).parent.glob("*.mjs"):
        shutil.copy(program, folder / "node_modules/.bin")
    vocabulary_of(GRANITE)
    package_templates("trl")


def run_all(folder, words):
    """Whether some ran, and all of those passed."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("There is a network besides loopback, so no client was started.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    scratch = Path(tempfile.mkdtemp(prefix="runs-", dir=folder))
    (strict,) = [source for source, name in package_templates("trl") if name == STRICT_TEMPLATE]
    passed = []
    for template, model in {"granite": unspool.load(GRANITE), "qwen3.5": model_of(strict, scratch)[0]}.items():
        with scripted_server(model, episodes=True, episodes_key=TRAINERS_KEY) as (url, engine):
            for run in RUNS:
                if set(words) <= set((title := f"{run.title} {template}").split()):
                    own = scratch / title.replace(" ", "-")
                    check = overflow_faults if run.overflows else episode_faults if run.in_episode else faults
                    found = list(check(run, url, engine, own, folder / "node_modules/.bin"))
                    print(f"{'FAILED' if found else 'passed'}  {title}", *found, sep="\n", flush=True)
                    passed.append(not found)
    print(f"{sum(passed)} of {len(passed)} runs passed.")
    return bool(passed) and all(passed)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORD")
    parser.add_argument("--folder", type=Path, help="keep the packages and each run's prompts here, and reuse them")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.isolated:
        return not run_all(options.folder, options.words)
    with tempfile.TemporaryDirectory(prefix="unspool-agents-") as temporary:
        install(folder := (options.folder or Path(temporary)).resolve())
        sys.stdout.flush()
        again = [sys.executable, "-m", __spec__.name, "--isolated", "--folder", folder, *options.words]
        environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
        return subprocess.run(["unshare", "--map-root-user", "--net", *again], env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
