//! Tables as DataFusion reads them, through the same intake as streams.

use std::fmt;
use std::future::poll_fn;
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Column, Result, ScalarValue};
use datafusion::execution::{SessionState, TaskContext};
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableSource, TableType};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExprRef};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::*;
use tokio::sync::Mutex;

use crate::Error;
use crate::catalog::{ColumnKind, Relation, Table};
use crate::connectors::source::{FileEntry, Source};
use crate::connectors::{ScanRequest, TableScan};
use crate::context::RuntimeContext;
use crate::formats::Compression;
use crate::ingest::block_reader::{BlockReader, constant};
use crate::ingest::intake::Intake;
use crate::ingest::output::{ChunkRows, IntakeItem};
use crate::ingest::table_source::read_options;
use crate::planner::ScanPlan;

/// What a table on a server is taken to weigh, when a join chooses the side to keep in memory.
const ASSUMED_DATABASE_BYTES: u64 = 32 << 20;

/// How many times larger a compressed or binary file is taken to be as text.
const ASSUMED_COMPRESSION: u64 = 8;

/// A smaller table is not worth more partitions than one.
const MAX_UNSPLIT_BYTES: u64 = 1 << 20;

#[derive(Debug)]
pub struct Provider {
    pub relation: Relation,
    pub context: Arc<RuntimeContext>,
}

#[async_trait]
impl TableProvider for Provider {
    fn schema(&self) -> SchemaRef {
        self.relation.schema()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    /// A condition on partitions or on `_file` alone decides which files are read at all. A connector that takes
    /// filters is told of any.
    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        let table = &self.relation.table;
        let is_per_file = |column: &&Column| {
            table
                .position(&column.name)
                .is_some_and(|it| matches!(table.columns[it].kind, ColumnKind::Partition | ColumnKind::File))
        };
        let takes_filters = table.options.location.capabilities().takes_filters;
        let support = |filter: &&Expr| {
            let is_useful = takes_filters || filter.column_refs().iter().all(is_per_file);
            if filter.any_column_refs() && is_useful && !filter.is_volatile() {
                TableProviderFilterPushDown::Inexact
            } else {
                TableProviderFilterPushDown::Unsupported
            }
        };
        Ok(filters.iter().map(support).collect())
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let Relation { table, event_times, .. } = &self.relation;
        let plan = ScanPlan::new(table, &self.relation.project(projection), event_times, session.execution_props())?;
        let mut files = self.context.inputs.files(&table.options, table.is_managed).await?;
        for filter in filters {
            files = self.prune(files, filter, session)?;
        }
        self.context.observer.expect_bytes(files.iter().map(|file| file.size).sum());
        let mut scan = Scan::new(plan, files, &self.context);
        if table.options.location.capabilities().payload.is_rows() {
            let request = ScanRequest {
                fields: table.stored.clone(),
                columns: scan.reader.stored_names(),
                filters: filters.to_vec(),
                has_timestamp_format: table.options.format.notation.timestamp_format.is_some(),
            };
            let location = table.options.location.clone();
            let prepared = tokio::task::spawn_blocking(move || location.scan(&request));
            scan.of_connector = Some(prepared.await.map_err(Error::from)??.into());
        }
        Ok(ScanExec::new(Arc::new(scan), 1))
    }
}

impl Provider {
    fn prune(&self, files: Vec<FileEntry>, filter: &Expr, session: &dyn Session) -> crate::Result<Vec<FileEntry>> {
        let table = &self.relation.table;
        if files.is_empty() {
            return Ok(files);
        }
        let columns: Vec<usize> =
            filter.column_refs().iter().filter_map(|column| table.position(&column.name)).collect();
        let values = |&column: &usize| {
            let values =
                files.iter().map(|file| constant(table, column, &file.name, 0)).collect::<crate::Result<Vec<_>>>()?;
            Ok(ScalarValue::iter_to_array(values.into_iter().flatten())?)
        };
        let batch = RecordBatch::try_new(
            table.schema(&columns).into(),
            columns.iter().map(values).collect::<crate::Result<_>>()?,
        )?;
        let filter = session.create_physical_expr(filter.clone(), &batch.schema().try_into()?)?;
        // Where the condition fails on some file, the query's own filter has the last word.
        let Ok(keep) = filter.evaluate(&batch).and_then(|keep| keep.into_array(files.len())) else { return Ok(files) };
        Ok(files
            .into_iter()
            .zip(keep.as_boolean())
            .filter(|(_, keep)| *keep == Some(true))
            .map(|(file, _)| file)
            .collect())
    }
}

pub struct Scan {
    pub reader: Arc<BlockReader>,
    pub files: Vec<FileEntry>,
    /// What gives the rows of a table that has no files.
    of_connector: Option<Arc<dyn TableScan>>,
    context: Arc<RuntimeContext>,
}

impl fmt::Debug for Scan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Scan").field("table", &self.reader.plan.table.name).finish_non_exhaustive()
    }
}

impl Scan {
    pub fn new(plan: ScanPlan, files: Vec<FileEntry>, context: &Arc<RuntimeContext>) -> Self {
        Self {
            reader: Arc::new(BlockReader::new(plan, false, Some(files.clone()))),
            files,
            of_connector: None,
            context: context.clone(),
        }
    }

    fn start(&self) -> crate::Result<Intake<()>> {
        let options = &self.reader.plan.table.options;
        let read_options = read_options(options, self.reader.stored_names(), false);
        let source = match &self.of_connector {
            Some(scan) => Source::scan(scan.clone(), read_options),
            None if let Some(spool) = self.context.inputs.spooled_messages(&options.location) => {
                spool.replay(read_options)
            }
            None => Source::files(self.files.clone(), read_options),
        };
        Ok(self.intake(source))
    }

    pub fn start_piece(
        &self,
        entry: &FileEntry,
        range: std::ops::Range<u64>,
        ending: Option<crate::connectors::source::Ending>,
    ) -> Intake<()> {
        let read_options = read_options(&self.reader.plan.table.options, self.reader.stored_names(), false);
        self.intake(Source::piece(entry.clone(), range, ending, read_options))
    }

    fn intake(&self, source: Source) -> Intake<()> {
        Intake::new(source, self.reader.clone(), Arc::new(()), self.context.intake_depth(0), Some(self.context.started))
    }

    async fn next_batch(&self, intake: &Mutex<Intake<()>>) -> crate::Result<Option<RecordBatch>> {
        let table = &self.reader.plan.table;
        let observer = &self.context.observer;
        let mut intake = intake.lock().await;
        while let Some(item) = poll_fn(|cx| intake.poll_next(cx)).await {
            let IntakeItem::Rows(mut rows) = item? else { continue };
            self.check_fit(&rows)?;
            let skipped = std::mem::take(&mut rows.skipped);
            let rejects = rows.take_bad(table.options.on_bad_row, observer);
            let mut rejects = rejects.inspect_err(|_| intake.close())?;
            let new_rows = self.context.inputs.count_once(&table.name, &rows.name, rows.count, &mut rejects);
            observer.read(new_rows, rows.bytes);
            let was_read_before = new_rows == 0 && rows.batch.num_rows() > 0;
            if !was_read_before {
                observer.skip(skipped);
            }
            observer.reject(&rejects)?;
            if rows.batch.num_rows() > 0 {
                return Ok(Some(rows.batch));
            }
        }
        self.context.inputs.set_confirmed(table, true);
        Ok(None)
    }

    /// Fails if the table's columns were inferred from a sample, and `rows` show that it was too small.
    pub fn check_fit(&self, rows: &ChunkRows<()>) -> crate::Result<()> {
        let options = &self.reader.plan.table.options;
        let misfit = || {
            let reject = &rows.bad.iter().find(|bad| bad.is_misfit)?.reject;
            Some(format!("{}:{}: {}", rows.name, reject.line.unwrap_or(0), reject.reason()))
        };
        let schema_drift = || rows.schema_drift.as_ref().map(|schema_drift| format!("{}: {schema_drift}", rows.name));
        if !options.inferred.is_sampled {
            return Ok(());
        }
        let Some(cause) = misfit().or_else(schema_drift) else { return Ok(()) };
        self.context.inputs.outgrew_sample(&options.location);
        Err(Error::in_data(format!("{cause}, unlike the rows that its columns were inferred from"))
            .with_help("declare the table's columns, as DESCRIBE gives them"))
    }
}

/// Reads some `columns` of a `table` that was sampled, only to see that they fit.
pub async fn check_sample(
    table: &Arc<Table>,
    columns: &[usize],
    state: &SessionState,
    context: &Arc<RuntimeContext>,
) -> crate::Result<()> {
    let plan = ScanPlan::new(table, columns, &[], state.execution_props())?;
    let files = context.inputs.files(&table.options, true).await?;
    let scan = Scan::new(plan, files, context);
    let mut intake = scan.start()?;
    intake.is_quiet = true;
    while let Some(item) = poll_fn(|cx| intake.poll_next(cx)).await {
        if let IntakeItem::Rows(rows) = item? {
            scan.check_fit(&rows)?;
        }
    }
    Ok(())
}

/// One partition gives the rows in input order. Several take turns at the same intake.
pub struct ScanExec {
    pub scan: Arc<Scan>,
    intake: OnceLock<crate::Result<Arc<Mutex<Intake<()>>>>>,
    properties: Arc<PlanProperties>,
}

impl ScanExec {
    #[allow(clippy::new_ret_no_self)]
    fn new(scan: Arc<Scan>, partitions: usize) -> Arc<dyn ExecutionPlan> {
        let properties = PlanProperties::new(
            EquivalenceProperties::new(scan.reader.plan.schema.clone()),
            Partitioning::UnknownPartitioning(partitions),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        Arc::new(Self { scan, intake: OnceLock::new(), properties: Arc::new(properties) })
    }

    /// Whether [`Self::size`] is more than a guess.
    pub fn has_known_size(&self) -> bool {
        if self.scan.of_connector.is_some() {
            return self.scan.reader.plan.table.options.location.size().is_some();
        }
        self.scan.files.iter().all(|file| Compression::of(&file.name) == Compression::None)
    }

    /// About how many bytes its input would be as plain text.
    pub fn size(&self) -> u64 {
        text_size(&self.scan.reader.plan.table, &self.scan.files)
    }
}

pub fn text_size(table: &Table, files: &[FileEntry]) -> u64 {
    let is_packed =
        |file: &FileEntry| table.options.format.is_binary() || Compression::of(&file.name) != Compression::None;
    let location = &table.options.location;
    if location.capabilities().payload.is_rows() {
        return location.size().unwrap_or(ASSUMED_DATABASE_BYTES);
    }
    files.iter().map(|file| if is_packed(file) { ASSUMED_COMPRESSION * file.size } else { file.size }).sum()
}

impl fmt::Debug for ScanExec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.fmt_as(DisplayFormatType::Default, f)
    }
}

impl DisplayAs for ScanExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let plan = &self.scan.reader.plan;
        let columns: Vec<_> = plan.schema.fields().iter().map(|field| field.name().as_str()).collect();
        match self.scan.of_connector.as_ref().and_then(|scan| scan.description()) {
            Some(description) => write!(f, "Scan: {}, {description}", plan.table.name),
            None => write!(
                f,
                "Scan: {}, files={}, columns=[{}]",
                plan.table.name,
                self.scan.files.len(),
                columns.join(", ")
            ),
        }
    }
}

impl ExecutionPlan for ScanExec {
    fn name(&self) -> &str {
        "Scan"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn reset_state(self: Arc<Self>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Self::new(self.scan.clone(), self.properties.partitioning.partition_count()))
    }

    fn repartitioned(&self, partitions: usize, _: &ConfigOptions) -> Result<Option<Arc<dyn ExecutionPlan>>> {
        Ok((self.size() > MAX_UNSPLIT_BYTES).then(|| Self::new(self.scan.clone(), partitions)))
    }

    fn execute(&self, _: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let intake =
            self.intake.get_or_init(|| self.scan.start().map(|intake| Arc::new(Mutex::new(intake)))).clone()?;
        let batches = futures::stream::try_unfold((self.scan.clone(), intake), |(scan, intake)| async {
            Ok(scan.next_batch(&intake).await?.map(|batch| (batch, (scan, intake))))
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }
}
