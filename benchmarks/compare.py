"""Time agents_sync beside its peers, against one loopback server, in a fresh process each time.

Each figure is the median of its samples. Contenders take turns, so a slow spell hits them all.
"""

import argparse
import compileall
import json
import os
import platform
import statistics
import subprocess
import sys
import time
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from contenders import BUILDERS
from replay import serving
from report import text
from targets import judge
from works import WORKS

DISTRIBUTIONS = {
    "pydantic_ai": "pydantic-ai-slim",
    "openai_agents": "openai-agents",
    "langgraph": "langgraph",
    "agno": "agno",
}


def sample(contenders, works, repeat, small):
    """Every value measured, by figure and then by contender."""
    samples = {}
    script = str(Path(__file__).with_name("works.py"))
    rounds = [
        name
        for _ in range(repeat)
        for name in works
        for _ in range(1 if small else WORKS[name].samples)
    ]
    with serving() as url:
        for done, name in enumerate(rounds):
            print(f"[{done + 1}/{len(rounds)}] {name}", file=sys.stderr)
            for contender in contenders:
                if contender not in WORKS[name].contenders:
                    continue
                command = [sys.executable, script, contender, name, "--url", url]
                output = subprocess.check_output(command + ["--small"] * small, timeout=600)
                for figure, value in json.loads(output.splitlines()[-1]).items():
                    samples.setdefault(figure, {}).setdefault(contender, []).append(value)
    return samples


def compare(contenders, works, repeat, small):
    versions = {name: version(DISTRIBUTIONS[name]) for name in contenders if name in DISTRIBUTIONS}
    # pip compiled the peers. A checkout may have no bytecode, and would pay for it at each start.
    compileall.compile_dir(Path(find_spec("agents_sync").origin).parent, quiet=2)
    began, load = time.monotonic(), os.getloadavg()[0]
    samples = sample(contenders, works, repeat, small)
    figures = {
        figure: {contender: statistics.median(values) for contender, values in row.items()}
        for figure, row in samples.items()
    }
    method = {
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "cores": os.cpu_count(),
        "load_before": load,
        "seconds": time.monotonic() - began,
        "repeat": repeat,
        "small": small,
        "versions": versions,
    }
    return {"method": method, "figures": figures, "targets": judge(samples), "samples": samples}


def some_of(known):
    def names(value):
        chosen = [name.strip().lower() for name in value.split(",")]
        if unknown := [name for name in chosen if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return chosen

    return {"type": names, "default": list(known), "help": f"some of {','.join(known)}"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", **some_of(BUILDERS))
    parser.add_argument("--work", **some_of(WORKS))
    parser.add_argument("--repeat", type=int, default=5)
    parser.add_argument("--small", action="store_true", help="a twentieth of each work, as a check")
    parser.add_argument("--json", action="store_true", help="print JSON, which report.py reads")
    args = parser.parse_args()
    if args.repeat < 1:
        parser.error("--repeat is at least 1")
    results = compare(args.only, args.work, args.repeat, args.small)
    print(json.dumps(results, indent=1) if args.json else text(results))


if __name__ == "__main__":
    main()
