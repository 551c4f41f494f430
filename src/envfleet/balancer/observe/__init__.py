"""What a balancer shows of its fleet: Prometheus metrics and the dashboard."""

from aiohttp import web

from envfleet.balancer.observe import dashboard, metrics
from envfleet.balancer.observe.monitor import monitoring


def mount(app: web.Application) -> None:
    """Add the routes of the metrics and the dashboard."""
    app.cleanup_ctx.append(monitoring)
    app.add_routes(metrics.routes)
    app.add_routes(dashboard.routes)
