//! The trait of a connector, and what a declaration gives it.

use std::path::Path;
use std::sync::Arc;

use super::{ExternalTable, SecretRule, SinkId, TwoPhaseSink};
use crate::{Error, Result};

/// The option in which every database connector takes the name of its table.
pub const TABLE_OPTION: &str = "table";

/// Makes the tables at the URLs of some schemes.
pub trait Connector: Send + Sync + 'static {
    /// The schemes of its URLs, without `://`. Help texts show the first.
    fn schemes(&self) -> &[&str];

    /// The names of its own `WITH` options, in lower case. A name that ends in `.` stands for all that start with it.
    ///
    /// weir refuses a declaration with an option that is neither one of these nor one of its own, such as `format`.
    fn options(&self) -> &[&str] {
        &[]
    }

    /// The whole names of the options whose values weir must never show or store. weir recognises names like
    /// `password` or `token` by itself.
    fn secret_options(&self) -> &[&str] {
        &[]
    }

    /// Where else its secrets stand, such as in a URL of its own shape. The rules hold for the whole process.
    fn secret_rules(&self) -> &[SecretRule] {
        &[]
    }

    /// Checks a declaration, and gives its table.
    ///
    /// It is called for each statement that names the table, and for `weir check`, so it must not connect to anything.
    fn table(&self, spec: &TableSpec) -> Result<Arc<dyn ExternalTable>>;

    /// The sink with this `id`, if it is one of this connector's and can be reached by its id alone.
    ///
    /// Such a sink is recovered, or rolled back, even if the job no longer declares its table. Others wait for that.
    fn reopen_sink(&self, id: &SinkId) -> Option<Box<dyn TwoPhaseSink>> {
        let _ = id;
        None
    }
}

/// What a `CREATE` statement declares a location as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Declared {
    /// `CREATE TABLE`: it is read to its end, or written.
    Table,
    /// `CREATE STREAM`.
    Stream,
}

/// The part of a declaration that is for its connector. It may hold secrets.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct TableSpec<'a> {
    /// The `location`, as it was written.
    pub url: &'a str,
    /// The connector's own [options](Connector::options), in the order in which they were written.
    pub options: &'a [(String, String)],
    /// `None` for a location that is only named, as in `LOAD DATA`.
    pub declared: Option<Declared>,
    /// Where relative paths start, if that is not the working directory.
    pub(crate) directory: Option<&'a Path>,
}

impl<'a> TableSpec<'a> {
    /// A location that is only named, with no options.
    pub(crate) fn of_url(url: &'a str) -> Self {
        Self { url, options: &[], declared: None, directory: None }
    }

    /// The URL without its scheme and `://`.
    pub fn after_scheme(&self) -> &'a str {
        self.url.split_once("://").map_or(self.url, |(_, rest)| rest)
    }

    /// The value of an option. If it was written twice, the last counts.
    pub fn option(&self, name: &str) -> Option<&'a str> {
        self.options.iter().rfind(|(given, _)| given == name).map(|(_, value)| value.as_str())
    }

    /// What follows the scheme, as a path that holds in the working directory. A warehouse may have kept the
    /// declaration from a run in another.
    pub fn path(&self) -> String {
        match self.directory {
            Some(directory) => directory.join(self.after_scheme()).to_string_lossy().into_owned(),
            None => self.after_scheme().to_owned(),
        }
    }

    /// Checks the declaration of a table in a database, and gives the name that the table has there.
    pub(crate) fn database_table(&self) -> Result<String> {
        if self.declared == Some(Declared::Stream) {
            return Err(Error::new("a database cannot be a stream").with_help("write CREATE TABLE").at_word(self.url));
        }
        match self.option(TABLE_OPTION) {
            Some(name) => Ok(name.to_owned()),
            None => {
                Err(Error::new("which table of the database?").with_help("add table = 'its name'").at_word(self.url))
            }
        }
    }
}
