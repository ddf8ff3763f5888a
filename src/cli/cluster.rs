//! `weir cluster`.

use weir::Result;

use super::run::Resources;

#[derive(clap::Subcommand)]
pub enum ClusterCommand {
    /// Hand out the work of `weir run --cluster`; its port has no authentication
    Scheduler {
        /// Port 0 picks a free one
        #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:50050")]
        listen: String,
    },
    /// Do a scheduler's work; its ports have no authentication
    Executor {
        /// Where the scheduler listens
        #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:50050")]
        scheduler: String,
        /// The address on which to take two free ports
        #[arg(long, value_name = "HOST", default_value = "127.0.0.1")]
        listen: String,
        #[command(flatten)]
        resources: Resources,
    },
}

#[cfg(feature = "cluster")]
pub fn command(role: ClusterCommand) -> Result<()> {
    super::report::show_notices(super::screen::Screen::new().into());
    super::run::runtime(&weir::Options::default())?.block_on(async {
        match role {
            ClusterCommand::Scheduler { listen } => weir::run_scheduler(&listen).await,
            ClusterCommand::Executor { scheduler, listen, resources } => {
                weir::run_executor(&scheduler, &listen, &resources.options()).await
            }
        }
    })
}

#[cfg(not(feature = "cluster"))]
pub fn command(_: ClusterCommand) -> Result<()> {
    Err(weir::missing_feature("cluster"))
}
