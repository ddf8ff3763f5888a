//! An executor's connections to the others, from which it fetches shuffled rows.
//!
//! Ballista has such a pool, but only for an engine that is not wrapped. With none, each fetch would use up a port.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use ballista_core::client::BallistaClient;
use ballista_core::client_pool::{BallistaClientPool, PooledClient};
use ballista_core::error::Result;
use ballista_core::extension::BallistaConfigGrpcEndpoint;
use ballista_core::utils::GrpcClientConfig;
use parking_lot::Mutex;

/// A connection that has been idle for longer is closed at the next fetch.
const MAX_IDLE_TIME: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct ShufflePool {
    idle: Arc<Mutex<Vec<IdleConnection>>>,
}

#[derive(PartialEq)]
struct Endpoint {
    host: String,
    port: u16,
    config: GrpcClientConfig,
}

struct IdleConnection {
    endpoint: Endpoint,
    client: BallistaClient,
    since: Instant,
}

impl ShufflePool {
    fn take_idle(&self, endpoint: &Endpoint) -> Option<BallistaClient> {
        let mut idle = self.idle.lock();
        let index = idle.iter().rposition(|connection| connection.endpoint == *endpoint)?;
        Some(idle.remove(index).client)
    }
}

impl std::fmt::Debug for ShufflePool {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("ShufflePool").finish_non_exhaustive()
    }
}

#[async_trait]
impl BallistaClientPool for ShufflePool {
    async fn acquire(
        &self,
        host: &str,
        port: u16,
        config: &GrpcClientConfig,
        customize_endpoint: Option<Arc<BallistaConfigGrpcEndpoint>>,
    ) -> Result<PooledClient> {
        self.evict_idle().await;
        let endpoint = Endpoint { host: host.to_owned(), port, config: config.clone() };
        let client = match self.take_idle(&endpoint) {
            Some(client) => client,
            None => connect(&endpoint, customize_endpoint).await?,
        };
        let idle = self.idle.clone();
        let release = move |client| idle.lock().push(IdleConnection { endpoint, client, since: Instant::now() });
        Ok(PooledClient::new(client, Box::new(release)))
    }

    async fn evict_idle(&self) {
        self.idle.lock().retain(|connection| connection.since.elapsed() < MAX_IDLE_TIME);
    }
}

async fn connect(endpoint: &Endpoint, customize: Option<Arc<BallistaConfigGrpcEndpoint>>) -> Result<BallistaClient> {
    let Endpoint { host, port, config } = endpoint;
    BallistaClient::try_new(
        host,
        *port,
        config.max_message_size,
        config.use_tls,
        customize,
        config.io_retries_times,
        config.io_retry_wait_time_ms,
        config.initial_connection_window_size,
        config.initial_stream_window_size,
    )
    .await
}
