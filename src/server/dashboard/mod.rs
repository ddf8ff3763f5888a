//! The dashboard, `/metrics` and `/healthz`, over HTTP.

mod guard;
mod listener;

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::extract::{ConnectInfo, Path, Query, Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Json, Router};
use guard::{Grants, Guard};
use listener::{LimitedListener, Peer};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use serde::Deserialize;
use serde_json::json;
use tokio::task::spawn_blocking;

use super::{Logins, Threads};
use crate::formats::html::{CHART_SCRIPT, RESULT_SCRIPT, STYLE};
use crate::observe::QueryStatus;
use crate::random::random_bytes;
use crate::{Board, Error, Result, TextFormat, TextWriter, types};

/// How many rows the page's table shows.
const TABLE_ROWS: usize = 100;

const LATENCY_BUCKETS: [f64; 10] = [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5, 10.0];

/// The chart library sets styles of its own, and nothing may come from anywhere else.
const POLICY: &str =
    "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src data: blob:; frame-ancestors 'none'";

static METRICS: OnceLock<Option<PrometheusHandle>> = OnceLock::new();

/// A web page of what is on a [`Board`]. It is served until this is dropped.
#[derive(Debug)]
pub struct Dashboard {
    address: SocketAddr,
    token: Option<String>,
    _threads: Threads,
}

#[derive(Deserialize)]
struct Filter {
    #[serde(default)]
    key: String,
}

impl Dashboard {
    /// Makes `/metrics` show the sessions that are opened after this, unless the process has another recorder.
    pub fn record_metrics() {
        METRICS.get_or_init(|| PrometheusBuilder::new().set_buckets(&LATENCY_BUCKETS).ok()?.install_recorder().ok());
    }

    /// Serves `board` at `address`. The `logins` are asked for `always`, or else on any address but loopback.
    pub fn start(address: &str, board: Board, logins: Logins, always: bool) -> Result<Self> {
        Self::serve(address, board, logins, always, None)
    }

    /// Serves `board` at `address`. On loopback it answers only those who have its [`url`](Self::url), and so not
    /// every user of the machine. On any other address the `logins` are asked for.
    pub fn start_with_token(address: &str, board: Board, logins: Logins) -> Result<Self> {
        let token = format!("{:032x}", u128::from_be_bytes(random_bytes()?));
        Self::serve(address, board, logins, false, Some(token))
    }

    fn serve(address: &str, board: Board, logins: Logins, always: bool, token: Option<String>) -> Result<Self> {
        let threads = Threads::new(1)?;
        let (bound, socket) = threads.listen(address, "--ui")?;
        let is_guarded = always || !bound.ip().is_loopback();
        if is_guarded && !always && logins.admin.is_none() && logins.session.catalog().roles()?.is_empty() {
            return Err(Error::new(format!("on {address} the dashboard needs a login, and there is none"))
                .with_help("set WEIR_ADMIN_PASSWORD, and log in as admin"));
        }
        let given = address.rsplit_once(':').map(|(name, _)| name.to_owned());
        let names = ["localhost".to_owned()].into_iter().chain(given).chain(sysinfo::System::host_name()).collect();
        let token = if is_guarded { None } else { token };
        let guard = Guard { names, logins: is_guarded.then_some(logins), token: token.clone() };
        let file = |kind: &'static str, content: fn() -> &'static str| {
            get(async move || ([(header::CONTENT_TYPE, format!("text/{kind}; charset=utf-8"))], content()))
        };
        let routes = Router::new()
            .route("/", file("html", || include_str!("index.html")))
            .route("/page.css", file("css", || STYLE))
            .route("/charts.js", file("javascript", || &CHART_SCRIPT))
            .route("/result.js", file("javascript", || RESULT_SCRIPT))
            .route("/dashboard.js", file("javascript", || include_str!("dashboard.js")))
            .route("/status", get(status))
            .route("/queries/{id}", get(view))
            .route("/queries/{id}/rows.csv", get(download))
            .route("/metrics", get(metrics))
            .layer(from_fn_with_state(Arc::new(guard), admit))
            .route("/healthz", get("ok\n"))
            .with_state(board);
        let service = routes.into_make_service_with_connect_info::<Peer>();
        threads.handle.spawn(axum::serve(LimitedListener::new(socket), service).into_future());
        threads.handle.spawn(async {
            // Until it is asked to, the recorder keeps every latency.
            while let Some(Some(metrics)) = METRICS.get() {
                metrics.run_upkeep();
                tokio::time::sleep(Duration::from_secs(5)).await;
            }
        });
        Ok(Self { address: bound, token, _threads: threads })
    }

    /// What to open in a browser, with the token if there is one.
    pub fn url(&self) -> String {
        let query = self.token.as_ref().map(|token| format!("?token={token}")).unwrap_or_default();
        format!("http://{}/{query}", self.address)
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

async fn admit(
    State(guard): State<Arc<Guard>>,
    ConnectInfo(Peer(peer)): ConnectInfo<Peer>,
    mut request: Request,
    next: Next,
) -> Response {
    if let Some(refusal) = guard.refuse_other_sites(request.headers()) {
        return refusal;
    }
    if let Some(refusal) = guard.refuse_without_token(request.uri(), request.headers()) {
        return refusal;
    }
    let headers = request.headers().clone();
    let Ok(Some(grants)) = spawn_blocking(move || guard.grants(&headers, peer)).await else {
        let challenge = [(header::WWW_AUTHENTICATE, r#"Basic realm="weir", charset="UTF-8""#)];
        return (StatusCode::UNAUTHORIZED, challenge, "log in as admin, or as a role\n").into_response();
    };
    request.extensions_mut().insert(grants);
    let mut response = next.run(request).await;
    let headers = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

/// `query` as it may be seen. Its SQL, its pipeline and its errors name other tables, so a role gets only its rows, and
/// only while the table that it is granted is the one that the query filled.
fn permitted(query: QueryStatus, grants: &Grants) -> Option<QueryStatus> {
    let Some(grants) = grants else { return Some(query) };
    if grants.get(query.table.as_ref()?)? != query.definition.as_ref()? {
        return None;
    }
    let failure = query.failure.as_ref().map(|_| "the server's log has the cause".to_owned());
    Some(QueryStatus { sql: String::new(), pipeline: None, failure, ..query })
}

async fn status(State(board): State<Board>, Extension(grants): Extension<Grants>) -> Json<serde_json::Value> {
    let (queries, mut jobs) = board.look();
    let queries: Vec<_> =
        queries.into_iter().filter_map(|(id, query)| Some((id, permitted(query, &grants)?))).collect();
    if grants.is_some() {
        jobs.clear();
    }
    Json(json!({ "now": types::now(), "queries": queries, "jobs": jobs.into_iter().collect::<Vec<_>>() }))
}

/// Does `work` on a query's rows, away from the thread that answers requests.
async fn with_query(
    board: Board,
    id: u64,
    grants: Grants,
    work: impl FnOnce(QueryStatus) -> Result<Response> + Send + 'static,
) -> Response {
    let Some(query) = board.look().0.remove(&id).and_then(|query| permitted(query, &grants)) else {
        return StatusCode::NOT_FOUND.into_response();
    };
    let done = spawn_blocking(move || work(query)).await.map_err(Error::from).flatten();
    done.unwrap_or_else(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response())
}

async fn view(
    State(board): State<Board>,
    Extension(grants): Extension<Grants>,
    Path(id): Path<u64>,
    Query(filter): Query<Filter>,
) -> Response {
    with_query(board, id, grants, move |query| Ok(Json(query.sheet.view(&filter.key, TABLE_ROWS)?).into_response()))
        .await
}

async fn download(
    State(board): State<Board>,
    Extension(grants): Extension<Grants>,
    Path(id): Path<u64>,
    Query(filter): Query<Filter>,
) -> Response {
    let work = move |query: QueryStatus| {
        if let Some(cause) = query.failure {
            return Ok((StatusCode::CONFLICT, format!("the view has stopped: {cause}\n")).into_response());
        }
        let writer = TextWriter::new(TextFormat::Delimited(b','), query.sheet.schema.clone());
        let mut text = Vec::new();
        writer.header(&mut text);
        writer.rows(&query.sheet.select(&filter.key)?.batch, &mut text)?;
        let headers = [(header::CONTENT_TYPE, "text/csv; charset=utf-8"), (header::CONTENT_DISPOSITION, "attachment")];
        Ok((headers, text).into_response())
    };
    with_query(board, id, grants, work).await
}

async fn metrics(Extension(grants): Extension<Grants>) -> Response {
    if grants.is_some() {
        return (StatusCode::FORBIDDEN, "the metrics are for admin\n").into_response();
    }
    match METRICS.get().and_then(Option::as_ref) {
        Some(metrics) => ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], metrics.render()).into_response(),
        None => StatusCode::NOT_FOUND.into_response(),
    }
}
