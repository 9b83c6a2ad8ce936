"""Puts the middleware and the routes of the client port together."""

from aiohttp import web

from outrider_proxy.admin.bench import BenchRoutes
from outrider_proxy.admin.disk import disk_routes
from outrider_proxy.admin.explanations import ExplanationRoutes
from outrider_proxy.admin.keys import KeyRoutes
from outrider_proxy.admin.logs import log_routes
from outrider_proxy.admin.model_loading import ModelLoadingRoutes
from outrider_proxy.admin.ollama_models import ManageRoutes
from outrider_proxy.admin.page_routes import PageRoutes
from outrider_proxy.admin.proxies import ProxyStatus
from outrider_proxy.admin.pull import pull_routes
from outrider_proxy.admin.routes import AdminRoutes
from outrider_proxy.api import fallback, key_limits
from outrider_proxy.api.gateway import Gateway
from outrider_proxy.api.ollama.pull import PullRoutes
from outrider_proxy.api.routes import client_routes
from outrider_proxy.app import shared_store
from outrider_proxy.app.services import Services
from outrider_proxy.catalog.chat_templates import ChatTemplates
from outrider_proxy.control.pulls import Puller
from outrider_proxy.http import cors, middleware
from outrider_proxy.http.backpressure import SLOW_READERS, SlowReaders
from outrider_proxy.http.body import LARGEST_BODY
from outrider_proxy.metrics.routes import metrics_routes


def web_application(services: Services, agent_port: int) -> web.Application:
    settings, catalog, cluster = services.settings, services.catalog, services.cluster
    scheduler, events = services.scheduler, services.events
    proxies = ProxyStatus(cluster.role, services.state.journal, services.own_status)
    app = web.Application(client_max_size=LARGEST_BODY)
    app[SLOW_READERS] = SlowReaders()
    middleware.install(app, services.access, services.request_listeners)
    services.readiness.install(app)
    key_limits.install(app, services.usage)
    proxies.warn_of_unstored_revocations(app)
    if settings.redis:
        shared_store.catch_up_before_admin_calls(app, services.state, services.cluster.role)
    cors.install(app, settings.allowed_origins)
    allowed, templates = key_limits.AllowedModels(catalog), ChatTemplates(catalog.inspector)
    gateway = Gateway(
        allowed, services.router, scheduler.fleet, settings.keep_alive_seconds, templates.header
    )
    app.add_routes(client_routes(gateway, settings.responses))
    puller = Puller(catalog, cluster, scheduler.fleet)
    app.add_routes([*PullRoutes(gateway, puller).routes(), *pull_routes(puller)])
    app.add_routes(ManageRoutes(gateway, catalog).routes())
    fallback.install(app, allowed)
    admin = AdminRoutes(
        catalog,
        services.declarations,
        services.operator,
        scheduler,
        events,
        services.recent_requests,
        proxies,
    )
    keys = KeyRoutes(
        services.credentials,
        services.secret_files,
        services.access,
        services.usage,
        catalog,
        events,
    )
    page = PageRoutes(
        services.access.sign_in,
        services.credentials,
        catalog,
        scheduler,
        services.history,
        services.recent_requests,
        settings.agent_host,
        agent_port,
    )
    app.add_routes([*admin.routes(), *keys.routes(), *page.routes()])
    app.add_routes(disk_routes(cluster))
    loading = ModelLoadingRoutes(catalog, gateway, scheduler, services.recent_requests)
    app.add_routes(loading.routes())
    why = ExplanationRoutes(catalog, cluster, scheduler, services.operator, events, services.logs)
    app.add_routes(why.routes())
    app.add_routes(BenchRoutes(gateway, services.bench_copies).routes())
    app.add_routes(log_routes(services.logs, cluster, catalog))
    listeners, credentials = services.request_listeners, services.credentials
    app.add_routes(metrics_routes(catalog, cluster, scheduler, events, listeners, credentials))
    return app
