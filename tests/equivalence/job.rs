//! A generated job: its statements, how its rows are cut and delivered, and what happens between its runs.

use std::fmt;

use super::choices::{Choices, Outline, Recipe};
use super::data::{Cells, Data, Flaws, STREAMS};
use super::query::{Generator, Purpose, Query};
use super::sql::{Dialect, Expr, Type, spell};

/// Where a [`Piece`] ends when it ends with its stream.
pub const WHOLE: usize = 1000;

/// Statements that never wait on time, and read a column that no generated query does. Each has its columns' types.
const NEIGHBOURS: &[(&str, &[Type])] = &[
    ("SELECT id AS n0, note AS n1 FROM a", &[Type::Integer, Type::Integer]),
    ("SELECT id AS n0, ts AS n1, note AS n2 FROM b WHERE note > 2", &[Type::Integer, Type::Time, Type::Integer]),
    ("SELECT f AS n0, sum(note) AS n1 FROM a GROUP BY f", &[Type::Boolean, Type::Integer]),
    ("SELECT DISTINCT note AS n0 FROM b", &[Type::Integer]),
];

#[derive(Clone)]
pub struct Statement {
    pub query: Query,
    pub emit: &'static str,
    pub zone: &'static str,
    /// The format of the directory that it writes. Without one it prints.
    pub sink: Option<&'static str>,
}

impl Statement {
    /// The directory that it writes, which is named after its first column.
    pub fn directory(&self) -> String {
        format!("out_{}", self.query.columns[0].sql)
    }

    pub fn declare_sink(&self, format: &str) -> String {
        let columns: Vec<_> = self.query.columns.iter().map(|it| format!("{} {}", it.sql, it.kind.sql())).collect();
        let name = self.directory();
        format!("CREATE TABLE {name} ({}) WITH (location = '{name}/', format = '{format}');\n", columns.join(", "))
    }

    fn sql(&self) -> String {
        let insert = self.sink.map(|format| format!("{}INSERT INTO {} ", self.declare_sink(format), self.directory()));
        format!("{}{}{}{};\n", self.query.views, insert.unwrap_or_default(), self.query.sql, self.emit)
    }
}

/// More bytes of one stream: those up to `end` thousandths of it.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    pub stream: usize,
    pub end: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    /// With `--drain`.
    Drain,
    /// It follows its files, until SIGTERM.
    Stop,
    /// The same, until SIGKILL.
    Kill,
}

/// One process of a job.
#[derive(Clone, Debug)]
pub struct Run {
    pub pieces: Vec<Piece>,
    pub ending: Ending,
    pub threads: usize,
}

/// What changes before the last run.
#[derive(Clone)]
pub enum Edit {
    /// The query of the first statement.
    Query(Query),
    /// The rows of the table. A result that changes is brought up to date, and final rows stay.
    Table { rows: Vec<String>, is_result_final: bool },
}

#[derive(Clone)]
pub struct Job {
    pub data: Data,
    pub flaws: Flaws,
    /// The generated statement, then any neighbour.
    pub statements: Vec<Statement>,
    /// Whether it reads sockets, in one run. Else it reads files, with a checkpoint.
    pub uses_sockets: bool,
    pub runs: Vec<Run>,
    pub edit: Option<Edit>,
    pub outline: Outline,
}

#[derive(Clone, Copy, PartialEq)]
enum Scenario {
    Sockets,
    /// Printing, with a checkpoint.
    Printing,
    Sinks,
    EditedQuery,
    EditedTable,
}

impl Job {
    pub fn generate(recipe: &Recipe) -> Self {
        let (mut job, scenario) = Self::unedited(recipe);
        if scenario == Scenario::EditedQuery {
            let types = |query: &Query| query.columns.iter().map(|column| column.kind).collect::<Vec<_>>();
            let query = &job.statements[0].query;
            let mut settings = job.outline.settings.clone();
            // Their ids are random, so this shuffles them.
            settings.sort();
            let mut edits = settings.into_iter().map(|setting| {
                let (mut edited, _) = Self::unedited(&Recipe { edited: Some(setting), ..recipe.clone() });
                edited.statements.remove(0).query
            });
            let edited = edits
                .find(|edited| edited.sql != query.sql && types(edited) == types(query) && edited.reads_a_stream());
            job.edit = Some(Edit::Query(edited.unwrap_or_else(|| with_one_more_column(query))));
        }
        job
    }

    fn unedited(recipe: &Recipe) -> (Self, Scenario) {
        let choices = Choices::new(recipe);
        let scenario = match choices.below(20) {
            0..6 => Scenario::Sockets,
            6..8 => Scenario::Printing,
            8..15 => Scenario::Sinks,
            15..19 => Scenario::EditedQuery,
            _ => Scenario::EditedTable,
        };
        let is_edited = matches!(scenario, Scenario::EditedQuery | Scenario::EditedTable);
        let flaws = if choices.percent(35) && !is_edited { Flaws::All } else { Flaws::None };
        let data = Data::generate(&choices, flaws);
        let runs = runs(&choices, scenario);

        let sink = match scenario {
            Scenario::Sockets | Scenario::Printing => None,
            // Final rows are told from open ones by reading the files.
            Scenario::EditedQuery => Some("json"),
            _ => Some(choices.pick(&["json", "parquet", "csv"])),
        };
        let emits_changes = choices.part(30, || ()).is_some();
        let favours_time = choices.percent(if flaws == Flaws::All { 85 } else { 45 });
        let purpose = Purpose { is_streamed: true, emits_changes, windows_any_time: flaws == Flaws::All, favours_time };
        let generator = Generator::new(&choices, &data, purpose);
        let emit = if emits_changes { " EMIT CHANGES" } else { "" };
        let statement = |query| Statement { query, emit, zone: data.zone, sink };

        // Late rows are rejected with no word of the query, so only one statement of a job may have any.
        let neighbour = choices.part(40, || {
            if flaws == Flaws::None && choices.percent(40) {
                return statement(streaming_query(&generator, "n"));
            }
            let query = plain_neighbour(&choices);
            // Only a statement that does not wait on the watermark may be in another zone.
            let zone = choices.part(15, || "Asia/Tokyo").unwrap_or(data.zone);
            Statement { zone, ..statement(query) }
        });
        let mut edit = None;
        let query = if scenario == Scenario::EditedTable {
            let is_result_final = choices.percent(25);
            edit = Some(Edit::Table { rows: Cells::new(&choices).table(), is_result_final });
            generator
                .finish(if is_result_final { generator.looking_up() } else { generator.following_the_table() }, "c")
        } else {
            streaming_query(&generator, "c")
        };
        let mut statements = vec![statement(query)];
        if scenario != Scenario::EditedTable {
            statements.extend(neighbour);
        }
        let outline = choices.outline.take();
        let uses_sockets = scenario == Scenario::Sockets;
        (Self { data: data.clone(), flaws, statements, uses_sockets, runs, edit, outline }, scenario)
    }

    pub fn script(&self, locations: &[String; 2]) -> String {
        let mut sql = self.data.declare_streams(locations);
        for statement in &self.statements {
            if statement.zone != self.data.zone {
                sql += &format!("SET TIME ZONE '{}';\n", statement.zone);
            }
            sql += &statement.sql();
        }
        spell(&sql, Dialect::Weir)
    }
}

pub fn file_locations() -> [String; 2] {
    STREAMS.map(|name| format!("{name}.csv"))
}

fn streaming_query(generator: &Generator, prefix: &str) -> Query {
    loop {
        let query = generator.query(prefix);
        if query.reads_a_stream() {
            return query;
        }
    }
}

fn with_one_more_column(query: &Query) -> Query {
    let added = Expr::column("added", query.columns[0].kind);
    let sql = format!("SELECT *, {} AS added FROM ({}) e", query.columns[0].sql, query.sql);
    Query { views: query.views.clone(), sql, columns: [query.columns.clone(), vec![added]].concat() }
}

fn plain_neighbour(choices: &Choices) -> Query {
    let (sql, types) = choices.pick(NEIGHBOURS);
    let columns = types.iter().enumerate().map(|(index, kind)| Expr::column(&format!("n{index}"), *kind));
    Query { views: String::new(), sql: sql.into(), columns: columns.collect() }
}

/// The last run drains what is left.
fn runs(choices: &Choices, scenario: Scenario) -> Vec<Run> {
    let endings: &[Ending] = match scenario {
        Scenario::Sockets => &[],
        // What a drain prints of open windows, and what is printed around a kill, may be printed again.
        Scenario::Printing => &[Ending::Stop],
        Scenario::Sinks => &[Ending::Drain, Ending::Drain, Ending::Drain, Ending::Stop, Ending::Stop, Ending::Kill],
        Scenario::EditedQuery | Scenario::EditedTable => &[Ending::Drain],
    };
    let restarts = if endings.is_empty() { 0 } else { 1 + choices.below(3) };
    let mut runs = Vec::new();
    let mut ends = [0; 2];
    for number in 0..=restarts {
        let is_last = number == restarts;
        let count = if endings.is_empty() { choices.pick(&[4, 12, 40]) } else { 2 + choices.below(7) };
        let mut pieces = Vec::new();
        for _ in 0..count {
            let stream = choices.below(2);
            ends[stream] = WHOLE.min(ends[stream] + choices.below(4 * WHOLE / (count * (restarts + 1))));
            let piece = Piece { stream, end: ends[stream] };
            pieces.extend(choices.part(100, || piece));
        }
        if is_last {
            pieces.extend([0, 1].map(|stream| Piece { stream, end: WHOLE }));
        }
        let ending = if is_last { Ending::Drain } else { choices.pick(endings) };
        runs.push(Run { pieces, ending, threads: 1 + choices.below(4) });
    }
    runs.retain(|run| !run.pieces.is_empty());
    runs
}

/// All that it takes to run the job by hand.
impl fmt::Display for Job {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "-- job.sql\n{}", self.script(&file_locations()))?;
        for (name, text) in self.data.files() {
            write!(out, "-- {name}\n{text}")?;
        }
        let delivery = if self.uses_sockets { "over sockets" } else { "by appending to the files, with a checkpoint" };
        writeln!(out, "-- Delivered {delivery}, up to these thousandths of each stream's bytes:")?;
        for run in &self.runs {
            let pieces: Vec<_> = run.pieces.iter().map(|it| format!("{} {}", STREAMS[it.stream], it.end)).collect();
            writeln!(out, "{:?}, on {} threads: {}", run.ending, run.threads, pieces.join(", "))?;
        }
        match &self.edit {
            Some(Edit::Query(query)) => {
                let sql = spell(&format!("{}{}", query.views, query.sql), Dialect::Weir);
                writeln!(out, "-- The first query, for the last run:\n{sql}")
            }
            Some(Edit::Table { rows, .. }) => write!(out, "-- p.csv, for the last run:\n{}", rows.concat()),
            None => Ok(()),
        }
    }
}
