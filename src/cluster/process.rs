//! The two kinds of process that make up a cluster.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use ballista_executor::executor_process::{ExecutorProcessConfig, start_executor_process};
use ballista_scheduler::cluster::BallistaCluster;
use ballista_scheduler::config::SchedulerConfig;
use ballista_scheduler::scheduler_process::{create_scheduler, start_grpc_service_with_listener};
use datafusion_proto::protobuf::{LogicalPlanNode, PhysicalPlanNode};

use super::MAX_MESSAGE_BYTES;
use super::codec::Codec;
use super::engine::ErrorEncodingEngine;
use super::link::route_to;
use crate::{Error, Result};

/// An executor that misses this many seconds of heartbeats is taken for dead, and its work is done again.
const EXECUTOR_TIMEOUT_SECONDS: u64 = 6;

/// Runs a scheduler on `address` until it fails. Its port has no authentication.
pub async fn run_scheduler(address: &str) -> Result<()> {
    let failed = |error: &dyn std::fmt::Display| Error::io(format_args!("run a scheduler on {address}"), error);
    let listener = tokio::net::TcpListener::bind(address).await.map_err(|error| failed(&error))?;
    let own = listener.local_addr().map_err(|error| failed(&error))?;
    let config = SchedulerConfig {
        bind_host: own.ip().to_string(),
        external_host: own.ip().to_string(),
        bind_port: own.port(),
        executor_timeout_seconds: EXECUTOR_TIMEOUT_SECONDS,
        expire_dead_executor_interval_seconds: 1,
        no_executors_grace_period_seconds: 30,
        finished_job_data_clean_up_interval_seconds: 120,
        grpc_server_max_decoding_message_size: MAX_MESSAGE_BYTES,
        grpc_server_max_encoding_message_size: MAX_MESSAGE_BYTES,
        grpc_client_max_message_size: MAX_MESSAGE_BYTES,
        override_physical_codec: Some(Arc::new(Codec::default())),
        ..SchedulerConfig::default()
    };
    let serve = async {
        let cluster = BallistaCluster::new_from_config(&config).await?;
        let scheduler = create_scheduler::<LogicalPlanNode, PhysicalPlanNode>(cluster, Arc::new(config)).await?;
        tracing::info!("listening on {own}");
        start_grpc_service_with_listener(listener, scheduler).await
    };
    serve.await.map_err(|error| failed(&error))
}

/// Runs an executor for the `scheduler` until it is stopped, on two free ports of `host`, which have no authentication.
pub async fn run_executor(scheduler: &str, host: &str, options: &crate::Options) -> Result<()> {
    let failed = |error: &dyn std::fmt::Display| Error::io(format_args!("run an executor for {scheduler}"), error);
    let (own_ip, scheduler) = route_to(scheduler).await?;
    let [data, control] = two_free_ports(host).map_err(|error| failed(&error))?;
    let work = tempfile::TempDir::with_prefix("weir-executor-").map_err(|error| failed(&error))?;
    let advertised = if data.ip().is_unspecified() { own_ip } else { data.ip() };
    let config = ExecutorProcessConfig {
        bind_host: data.ip().to_string(),
        external_host: Some(advertised.to_string()),
        port: data.port(),
        grpc_port: control.port(),
        scheduler_host: scheduler.ip().to_string(),
        scheduler_port: scheduler.port(),
        vcores: options.threads.get(),
        memory_pool_size: options.memory_limit,
        work_dir: Some(work.path().to_string_lossy().into()),
        executor_heartbeat_interval_seconds: 1,
        grpc_max_decoding_message_size: MAX_MESSAGE_BYTES,
        grpc_max_encoding_message_size: MAX_MESSAGE_BYTES,
        override_physical_codec: Some(Arc::new(Codec::default())),
        override_execution_engine: Some(Arc::new(ErrorEncodingEngine::default())),
        ..ExecutorProcessConfig::default()
    };
    tracing::info!("listening on {data} and {control}, for the scheduler at {scheduler}");
    start_executor_process(Arc::new(config)).await.map_err(|error| failed(&error))
}

fn two_free_ports(host: &str) -> std::io::Result<[SocketAddr; 2]> {
    // The first is held while the second is found, so that they differ.
    let first = TcpListener::bind((host, 0))?;
    let second = TcpListener::bind((host, 0))?;
    Ok([first.local_addr()?, second.local_addr()?])
}
