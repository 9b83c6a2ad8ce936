"""Outrider beside the bare engine, nginx, SMG and LiteLLM. See docs/performance.md."""

import argparse
import os
import platform
import resource

from bench.speed import (
    attached,
    cold_start,
    conversations,
    freeze,
    idle,
    many_agents,
    open_streams,
    overhead,
    placing,
    pool,
    real_model,
    returning,
    routing,
    soak,
    speculation,
)
from bench.speed.report import Report

PARTS = {
    "requests": overhead.requests,
    "tokens": overhead.tokens,
    "model": real_model.throughput,
    "cold-start": cold_start.first_token,
    "speculation": speculation.against_no_draft,
    "returning": returning.first_token,
    "attached": attached.throughput,
    "pool": pool.across_hosts,
    "routing": routing.mixed_speeds,
    "chats": conversations.on_stand_ins,
    "real-chats": conversations.on_real_engines,
    "agents": many_agents.reporting,
    "placing": placing.among_many_hosts,
    "freeze": freeze.frozen_engine,
    "streams": open_streams.with_deaf_clients,
    "idle": idle.at_rest,
    "soak": soak.mixed_load,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    chosen = parser.parse_args().parts or PARTS
    if unknown := [each for each in chosen if each not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}. Choose from {', '.join(PARTS)}.")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65536), most_files))
    # An installed program has its bytecode.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    print(f"{os.cpu_count()} cores, {platform.system()}, Python {platform.python_version()}")
    report = Report()
    for part in chosen:
        PARTS[part](report)
    report.finish()


main()
