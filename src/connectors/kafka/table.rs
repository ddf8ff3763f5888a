//! A topic as a table or a stream.

use std::fmt;

use async_trait::async_trait;

use super::{OPTION_PREFIX, sink, source};
use crate::Result;
use crate::connectors::remote::{Address, UrlStyle};
use crate::connectors::sink::{BatchSink, Replace, SinkTable, TwoPhaseSink};
use crate::connectors::{Capabilities, ExternalTable, SourceContext, TableSpec};

pub struct Topic {
    pub address: Address,
}

impl Topic {
    pub fn new(spec: &TableSpec) -> Self {
        Self { address: Address::new(spec.url, UrlStyle::Server).with_options(spec.options, OPTION_PREFIX) }
    }
}

impl fmt::Display for Topic {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.address)
    }
}

#[async_trait]
impl ExternalTable for Topic {
    fn capabilities(&self) -> Capabilities {
        Capabilities { takes_start: true, ..Capabilities::TOPIC }
    }

    async fn stream(&self, context: SourceContext) -> Result<()> {
        source::read(self.address.clone(), context).await
    }

    fn batch_sink(&self, table: &SinkTable, _: Replace) -> Result<Box<dyn BatchSink>> {
        sink::batch_sink(&self.address, table)
    }

    fn stream_sink(&self, table: &SinkTable) -> Result<Box<dyn TwoPhaseSink>> {
        sink::stream_sink(&self.address, table)
    }
}
