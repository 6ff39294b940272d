"""All that relies on parts of `distributed` that are not public.

No setting gives an in-process cluster its address, and a cluster over TCP would let every user of the machine run
code in this process. Nothing public adds a page to the dashboard of a running scheduler.
"""

from collections.abc import Callable
from typing import Any

from shardwin.errors import ShardwinError

# A sticky element stays in sight only within its parent, and Dask's own is one screen high. So both get another.
_TEMPLATE = """{% extends "simple.html" %}
{% block content %}<div>{{ above | safe }}<div id="figures">{{ super() }}</div></div>{% endblock %}"""


def keep_on_loopback(host: str) -> None:
    """An in-process cluster names itself by an address that it would find with a UDP connect to a public one.

    Once a name is in use it has to stay, or the clusters that have it would stop working.
    """
    from distributed.comm import inproc

    manager: Any = inproc.global_manager
    manager._ip = manager._ip or host


def mount(scheduler: Any, name: str, build: Callable[[Any], None], above: str) -> None:
    """Serve the Bokeh document that `build` fills at /name, in the look of Dask's pages and linked from them.

    The HTML in `above` comes first, and then the document, in an element with the id "figures".
    """
    hosts = [app for app in scheduler.http_application.applications if hasattr(app, "app_paths")]
    if not hosts:
        raise ShardwinError(
            "This cluster has no dashboard to add a page to. Install bokeh where the scheduler runs, "
            "and start it with a dashboard_address."
        )
    from distributed.dashboard import core
    from distributed.dashboard import scheduler as pages
    from distributed.dashboard.components import scheduler as components

    def document(_: Any, variables: dict[str, Any], doc: Any) -> None:
        build(doc)
        doc.template = components.env.from_string(_TEMPLATE)
        doc.template_variables.update(variables, above=above)

    variables = pages.template_variables(scheduler)
    variables["pages"].append(name)
    application: Any = core.BokehApplication
    app = application({f"/{name}": document}, scheduler, hosts[0].prefix, variables)
    scheduler.http_application.add_application(app)
    app.initialize(scheduler.loop)
    app.start()
