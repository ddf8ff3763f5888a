//! The `.slt` files under `tests/sql/`. Each has a session of its own, and an empty directory as `${dir}`.

use std::path::Path;

use sqllogictest::{DB, DBOutput, DefaultColumnType, Runner};
use tokio::runtime::Runtime;
use weir::{Mode, Options, Session};

use crate::support::{Folder, answer};

struct Weir(Session, Runtime);

impl DB for Weir {
    type Error = weir::Error;
    type ColumnType = DefaultColumnType;

    fn run(&mut self, sql: &str) -> weir::Result<DBOutput<DefaultColumnType>> {
        let Some(mut rows) = self.1.block_on(answer(&self.0, sql))? else { return Ok(DBOutput::StatementComplete(0)) };
        rows.iter_mut().flatten().filter(|cell| cell.is_empty()).for_each(|cell| *cell = "(empty)".into());
        Ok(DBOutput::Rows { types: Vec::new(), rows })
    }
}

pub fn run_all(group: &str, options: Options) {
    let pattern = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/sql").join(group).join("*.slt");
    let files: Vec<_> = glob::glob(&pattern.to_string_lossy()).unwrap().map(Result::unwrap).collect();
    assert!(!files.is_empty());
    let mut failures = Vec::new();
    for file in files {
        let folder = Folder::new();
        let variables = [("dir".to_owned(), folder.path("").to_string_lossy().into_owned())].into();
        let options = Options { variables, rejects: Some(folder.path(".rejects")), ..options.clone() };
        let mut runner = Runner::new(|| async { Ok(Weir(Session::new(options.clone())?, Runtime::new().unwrap())) });
        let records = sqllogictest::parse_file(&file).unwrap();
        failures.extend(
            records.into_iter().filter_map(|record| runner.run(record).err()).map(|it| it.display(false).to_string()),
        );
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

/// `scripts/spark_check.py` runs these on Spark too.
#[test]
fn the_dialect_has_sparks_meaning() {
    run_all("spark", Options::default());
}

#[test]
fn tables_and_the_catalog() {
    run_all("tables", Options::default());
}

#[test]
fn functions_refuse_results_past_the_memory_limit() {
    run_all("limits", Options { memory_limit: Some(64 << 20), ..Options::default() });
}

#[test]
fn streams_when_drained() {
    run_all("streams", Options { mode: Mode::Drain, ..Options::default() });
}

#[test]
fn streams_as_changes() {
    run_all("streams", Options { mode: Mode::Drain, prefer_changes: true, ..Options::default() });
}

#[test]
fn streams_in_batch_mode() {
    run_all("streams", Options { mode: Mode::Batch, ..Options::default() });
}
