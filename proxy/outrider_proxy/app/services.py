"""The proxy's long-lived objects, wired together."""

from outrider_proxy.addresses import is_loopback
from outrider_proxy.admin.card_names import events_with_card_names
from outrider_proxy.admin.recent_requests import RecentRequests
from outrider_proxy.admin.speed_history import SpeedHistory
from outrider_proxy.app.settings import ProxySettings
from outrider_proxy.auth.credentials import Credentials
from outrider_proxy.auth.secret_files import SecretFiles
from outrider_proxy.auth.usage import UsageCounter
from outrider_proxy.catalog.bench_copies import BenchCopies
from outrider_proxy.catalog.catalog import Catalog
from outrider_proxy.catalog.config_files import Declarations
from outrider_proxy.cluster.cluster import Cluster
from outrider_proxy.cluster.orders import Orders
from outrider_proxy.cluster.recorder import Recorder
from outrider_proxy.cluster.replica_logs import ReplicaLogs
from outrider_proxy.cluster.reports import ReportHandler
from outrider_proxy.control.operator_actions import OperatorActions
from outrider_proxy.control.own_status import own_status
from outrider_proxy.control.scheduler import Scheduler
from outrider_proxy.control.webhook import Webhook
from outrider_proxy.ha.role import Role
from outrider_proxy.http.access import Access
from outrider_proxy.http.middleware import Listener
from outrider_proxy.http.readiness import Readiness
from outrider_proxy.link.file_users import FileUsers
from outrider_proxy.link.files import FileExchange
from outrider_proxy.routing.dispatcher import Dispatcher
from outrider_proxy.routing.router import Router
from outrider_proxy.store.event_log import EventLog
from outrider_proxy.store.state import Event, State


class Services:
    def __init__(
        self, settings: ProxySettings, state: State, events: EventLog, role: Role, name: str
    ) -> None:
        """`name` is how other proxies show this one."""
        self.settings = settings
        self.state = state
        self.readiness = Readiness()
        self.credentials = Credentials(state)
        self.secret_files = SecretFiles(self.credentials, settings.data_dir)
        state.journal.listeners.append(self.secret_files.follow)
        self.usage = UsageCounter(state, settings.data_dir)
        self.access = Access(
            self.credentials, settings.keyless, on_loopback=is_loopback(settings.host)
        )
        # Each is called with the trace of every HTTP request that has ended.
        self.request_listeners: list[Listener] = []
        self.events = events
        self.webhook = Webhook(settings.webhook)
        self.cluster = cluster = Cluster(state, settings.policy, role)
        self.events.listeners.append(self._post)
        recorder, orders = Recorder(state, cluster, events), Orders(state, cluster, events)
        self.reports = reports = ReportHandler(state, cluster, events, recorder, orders)
        self.operator = OperatorActions(state, cluster, events, recorder, reports)
        self.logs = ReplicaLogs(state.logs, cluster, events.clock)
        self.catalog = Catalog(state, cluster, events)
        self.bench_copies = BenchCopies(state, cluster)
        self.declarations = Declarations(state, self.catalog, events, settings.data_dir)
        self.files = FileExchange(cluster, lambda: self.catalog.models)
        self.file_users = FileUsers(state, cluster)
        self.dispatcher = dispatcher = Dispatcher(cluster, settings.queue, self.catalog)
        self.router = Router(dispatcher, events)
        self.scheduler = Scheduler(cluster, reports, orders, self.catalog, dispatcher, events)
        self.own_status = lambda: own_status(
            name, cluster, dispatcher, self.scheduler, stopping=self.readiness.is_stopping
        )
        self.history = SpeedHistory(self.scheduler.fleet, self.events.clock)
        self.events.listeners.append(self.history.note)
        self.recent_requests = RecentRequests(lambda: self.catalog.models)
        self.request_listeners.append(self.recent_requests.add)

    def adopt(self, settings: ProxySettings) -> None:
        """Hand each setting that can change while the proxy runs to the object that uses it."""
        self.settings = settings
        self.cluster.policy = settings.policy
        self.access.keyless = settings.keyless
        self.dispatcher.limits = settings.queue
        self.webhook.url = settings.webhook

    def _post(self, event: Event) -> None:
        """Give the webhook an event in the status document's words."""
        (named,) = events_with_card_names([event], self.cluster.hosts)
        self.webhook.add(named)
