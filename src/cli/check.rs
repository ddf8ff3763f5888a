//! `weir check`.

use std::io::{self, Write};

use futures::TryStreamExt;
use weir::{Options, Result, Session};

use super::report::printable;
use super::run::{Scripts, runtime};

pub fn command(scripts: &Scripts) -> Result<()> {
    let (scripts, options) = scripts.read()?;
    runtime(&options)?.block_on(async {
        let mut run = Session::new(Options { check_only: true, ..options })?.run(scripts);
        while let Some(mut rows) = run.try_next().await? {
            let mut text = String::new();
            while let Some(batch) = rows.try_next().await? {
                text.extend(
                    weir::cell_text(batch.column(0))?.into_iter().flatten().map(|line| printable(&line) + "\n"),
                );
            }
            let _ = writeln!(io::stdout(), "{text}");
        }
        Ok(())
    })
}
