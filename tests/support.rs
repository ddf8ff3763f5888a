//! Runs weir as a library, or as a process in a folder of its own.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use futures::StreamExt;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;
use weir::{ResultKind, Script, Session};

pub type Row = Vec<String>;

/// Applies a row with a first cell `insert` or `delete` to `rows`.
pub fn apply_change(rows: &mut Vec<Row>, mut change: Row) {
    if change.remove(0) == "insert" {
        return rows.push(change);
    }
    let index = rows.iter().rposition(|row| *row == change);
    rows.remove(index.unwrap_or_else(|| panic!("the delete of a row that is not there: {change:?}")));
}

/// The rows of the last query of `sql`, as text, with its changes applied.
pub async fn answer(session: &Session, sql: &str) -> weir::Result<Option<Vec<Row>>> {
    let mut run = session.run([Script::from(sql)]);
    let mut readers = Vec::new();
    while let Some(mut result) = run.next().await.transpose()? {
        readers.push(tokio::spawn(async move {
            let mut rows = Vec::new();
            while let Some(batch) = result.next().await.transpose()? {
                let columns =
                    batch.columns().iter().map(|column| weir::cell_text(column)).collect::<weir::Result<Vec<_>>>()?;
                for row in 0..batch.num_rows() {
                    let row = columns.iter().map(|column| column[row].clone().unwrap_or("NULL".into())).collect();
                    if result.kind() == ResultKind::Changing { apply_change(&mut rows, row) } else { rows.push(row) }
                }
            }
            Ok(rows)
        }));
    }
    match readers.pop() {
        Some(last) => last.await.unwrap().map(Some),
        None => Ok(None),
    }
}

/// Waits until `check` gives something, and fails with what `state` says if that takes too long.
#[track_caller]
pub fn eventually<T>(mut check: impl FnMut() -> Option<T>, state: impl Fn() -> String) -> T {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        if let Some(found) = check() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting: {}", state());
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// The binary under test: the one that cargo built, unless `WEIR` names another, such as a release build.
pub fn binary() -> PathBuf {
    std::env::var_os("WEIR").map_or(env!("CARGO_BIN_EXE_weir").into(), PathBuf::from)
}

pub struct Folder {
    directory: TempDir,
    /// The environment of what runs in it, beside the tests' own.
    pub variables: Vec<(&'static str, String)>,
}

impl Folder {
    pub fn new() -> Self {
        Self { directory: TempDir::new().unwrap(), variables: Vec::new() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> &Self {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
        self
    }

    pub fn copy_of(path: &std::path::Path) -> Self {
        let copy = Self::new();
        assert!(Command::new("cp").arg("-R").arg(path.join(".")).arg(copy.path("")).status().unwrap().success());
        copy
    }

    /// A copy of what an earlier release left in `tests/stored/`.
    pub fn stored(name: &str) -> Self {
        Self::copy_of(&std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored").join(name))
    }

    pub fn copy(&self) -> Self {
        Self::copy_of(self.directory.path())
    }

    pub fn append(&self, name: &str, content: &str) {
        File::options().append(true).open(self.path(name)).unwrap().write_all(content.as_bytes()).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub fn json(&self, name: &str) -> Vec<serde_json::Value> {
        serde_json::Deserializer::from_str(&self.read(name)).into_iter().map(Result::unwrap).collect()
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(binary());
        command.args(arguments).current_dir(self.directory.path()).stdin(Stdio::null()).envs(self.variables.clone());
        command
    }

    pub fn start(&self, arguments: &[&str]) -> Process {
        Process::start(self.command(arguments))
    }

    /// Starts `weir run -e sql`, with more `arguments`.
    pub fn job(&self, sql: &str, arguments: &[&str]) -> Process {
        self.start(&[&["run", "-e", sql], arguments].concat())
    }
}

/// A running weir, with its output in files. Dropping it kills it.
pub struct Process {
    pub child: Child,
    output: Folder,
}

impl Process {
    pub fn start(mut command: Command) -> Self {
        let output = Folder::new();
        let file = |name| File::create(output.path(name)).unwrap();
        Self { child: command.stdout(file("out")).stderr(file("err")).spawn().unwrap(), output }
    }

    pub fn stdout(&self) -> String {
        self.output.read("out")
    }

    pub fn stderr(&self) -> String {
        self.output.read("err")
    }

    fn state(&self) -> String {
        format!("stdout:\n{:.2000}\nstderr:\n{}", self.stdout(), self.stderr())
    }

    /// The CSV rows printed so far, sorted, with changes applied.
    pub fn rows(&self) -> Vec<String> {
        let text = self.stdout();
        let mut lines = text[..text.rfind('\n').map_or(0, |end| end + 1)].lines();
        let is_changing = lines.next().is_some_and(|header| header.starts_with("_op,"));
        let mut rows = Vec::new();
        for line in lines {
            let (operation, row) = match line.split_once(',') {
                Some(change) if is_changing => change,
                _ => ("insert", line),
            };
            apply_change(&mut rows, vec![operation.into(), row.into()]);
        }
        rows.sort();
        rows.concat()
    }

    #[track_caller]
    pub fn await_rows(&self, want: &[&str]) -> &Self {
        eventually(|| (self.rows() == want).then_some(self), || format!("for {want:?}\n{}", self.state()))
    }

    /// Waits for `words` on standard error, and gives the rest of their line.
    #[track_caller]
    pub fn await_notice(&self, words: &str) -> String {
        eventually(|| Some(self.stderr().split_once(words)?.1.split_once('\n')?.0.to_owned()), || self.state())
    }

    pub fn signal(self, signal: Signal) -> Self {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
        self
    }

    #[track_caller]
    pub fn exits(mut self, code: i32) -> Self {
        let status = eventually(|| self.child.try_wait().unwrap(), || "for it to exit".into());
        assert_eq!(status.code(), Some(code), "{}", self.state());
        self
    }

    /// Waits for it to fail with an error that has all these `words`.
    #[track_caller]
    pub fn fails_with(self, words: &[&str]) {
        let error = self.exits(1).stderr();
        assert!(words.iter().all(|word| error.contains(word)), "not all of {words:?} are in: {error}");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

/// The variable that `scripts/servers.py` sets for a server. A test that needs one is marked `#[ignore]`.
#[track_caller]
pub fn server_variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run this test under scripts/servers.py"))
}

/// A name that no other test or run uses.
pub fn unique() -> String {
    format!("t{:016x}", fastrand::u64(..))
}

/// Runs `sql` and kills it, after a seeded moment, `WEIR_TEST_KILLS` times. Before each run, `feed` gets its number.
pub fn kill_repeatedly(folder: &Folder, sql: &str, mut feed: impl FnMut(u64)) -> u64 {
    let kills = std::env::var("WEIR_TEST_KILLS").map_or(6, |it| it.parse().unwrap());
    let mut moments = fastrand::Rng::with_seed(1);
    for round in 0..kills {
        feed(round);
        let mut job = folder.write("job.sql", sql).start(&["run", "job.sql"]);
        std::thread::sleep(Duration::from_millis(if round % 3 == 2 {
            moments.u64(1000..1300)
        } else {
            moments.u64(20..400)
        }));
        assert!(job.child.try_wait().unwrap().is_none(), "{}", job.stderr());
    }
    kills
}

/// Fails if any file under `path`, or any of `texts`, holds `secret`.
#[track_caller]
pub fn assert_hidden(secret: &str, path: &std::path::Path, texts: &[String]) {
    let files =
        glob::glob(&path.join("**/*").to_string_lossy()).unwrap().filter_map(|file| fs::read(file.unwrap()).ok());
    for text in files.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()).chain(texts.iter().cloned()) {
        assert!(!text.contains(secret), "the secret is in: {text:.600}");
    }
}
