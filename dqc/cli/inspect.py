"""dqc inspect"""

from __future__ import annotations

from typing import Annotated

from rich.console import Console
from typer import Option

from dqc.cli import options
from dqc.cli.audit import show_audit
from dqc.cli.printing import print_plan
from dqc.cli.session import session


def inspect(
    model: options.Model,
    layers: Annotated[bool, Option("--layers", help="Print a row for every layer.")] = False,
    verify: Annotated[bool, Option("--verify", help="Read every file, and check its checksum.")] = False,
    against: Annotated[
        str | None, Option(metavar="BASE", help="Judge each layer's error by its format. The flags below name BASE.")
    ] = None,
    lora: options.Lora = None,
    revision: options.Revision = None,
    variant: options.Variant = None,
    subfolder: options.Subfolder = None,
    config: options.Config = None,
    components: options.Components = None,
    offline: options.Offline = False,
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Show what a checkpoint or a model holds, from its configs and headers, or check it against its base."""
    with session(as_json, debug) as current:
        from dqc.checkpoint import manifest
        from dqc.checkpoint.file_parts import is_single_file
        from dqc.checkpoint.location import HubOptions
        from dqc.checkpoint.single_file import open_source
        from dqc.errors import DqcError
        from dqc.loading.load_plan import LoadPlan

        hub = HubOptions(revision, variant, subfolder, None, offline, config=config, components=components)
        if against is not None:
            if verify:
                raise DqcError("--verify and --against are two checks. Run them one after the other.")
            show_audit(current, model, against, hub, lora, layers)
            return
        if lora:
            raise DqcError("--lora is merged into the base. Name that with --against, or leave --lora out.")
        if verify and is_single_file(model):
            raise DqcError("A single file carries no checksums. Leave --verify out, or name a checkpoint's folder.")
        if verify and components:
            raise DqcError("--verify checks one checkpoint's folder. Leave --with out, and verify each by itself.")
        source = open_source(model, hub, headers_only=not verify)
        plan = LoadPlan.of(source, None).plan
        verified = manifest.verify(source.location.folder) if verify else None

        def for_people(console: Console) -> None:
            print_plan(console, plan, layers)
            if verified:
                console.print(f"All {verified} files are as they were written.")

        current.show({"verified_files": verified, **plan.to_dict()}, for_people)
