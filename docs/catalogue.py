"""Writes catalogue.md from the code: `python docs/catalogue.py`."""

import inspect
import itertools
import re
from pathlib import Path

import xpmetrics as xm

PAGE = Path(__file__).with_suffix(".md")
HEAD = """\
<!-- Written by docs/catalogue.py from the docstrings. -->
# Catalogue

Every metric also takes the [common keywords](data.md). Variances divide by n, and percentages are
fractions. A metric *streams* if an `Accumulator` scores it in constant memory. `xm.list_metrics()`
gives the same facts in code.
"""
BETTER = {"lower": "lower is better", "higher": "higher is better", "nearest": "nearer is better"}
STREAMS = {True: "streams", False: "needs all samples", None: "streams for some parameter values"}


def entry(info):
    own = info.function.definition.parameters.values()
    parameters = ", ".join(str(p.replace(annotation=p.empty)) for p in own)
    facts = [" or ".join(f"`{name}`" for name in info.short_names)]
    facts += ["" if info.best is None else f"best {info.best:g}", BETTER.get(info.direction)]
    facts.append(STREAMS[info.streams])
    text = re.split(r"\n\s*>>> ", inspect.getdoc(info.function))[0].strip()
    title = f"{info.name}({parameters})" if parameters else info.name
    return f"### `{title}`\n\n{text}\n\n{' · '.join(filter(None, facts))}\n"


def render():
    built_in = [info for info in xm.list_metrics() if info.name in xm.__all__]
    parts = [HEAD]
    for module, infos in itertools.groupby(built_in, lambda info: inspect.getmodule(info.function)):
        parts += [f"## {module.__doc__.splitlines()[0].rstrip('.')}\n", *map(entry, infos)]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
