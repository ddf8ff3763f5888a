//! Standard input, whose location is `-`.

use std::io::IsTerminal;
use std::sync::Arc;
use std::{fmt, io};

use async_trait::async_trait;

use crate::Result;
use crate::connectors::source::Chunk;
use crate::connectors::source::chunk::{send_from_thread, send_lines};
use crate::connectors::{Capabilities, Connector, ExternalTable, SourceContext, TableSpec};

const NAME: &str = "standard input";

pub struct StdinConnector;

impl Connector for StdinConnector {
    fn schemes(&self) -> &[&str] {
        &[]
    }

    fn table(&self, _: &TableSpec) -> Result<Arc<dyn ExternalTable>> {
        Ok(Arc::new(Stdin))
    }
}

struct Stdin;

impl fmt::Display for Stdin {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(NAME)
    }
}

#[async_trait]
impl ExternalTable for Stdin {
    fn capabilities(&self) -> Capabilities {
        // A terminal gives more after an end of input.
        Capabilities { is_exclusive: true, is_single_use: !io::stdin().is_terminal(), ..Capabilities::default() }
    }

    async fn stream(&self, context: SourceContext) -> Result<()> {
        let connection = context.open_connection(NAME).await?;
        let read_options = context.output.read_options.clone();
        let work = move |send: &dyn Fn(Chunk) -> io::Result<()>| {
            let text = read_options.coding.open(io::stdin(), "")?;
            send_lines(text, read_options.find_record_end, send)?.map_or(Ok(()), send)
        };
        send_from_thread(work, NAME, connection.input, &context.output).await?;
        connection.close().await
    }
}
