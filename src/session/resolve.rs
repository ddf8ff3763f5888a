//! Names in a statement to tables. It may wait for input, so it runs off the async threads.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::datasource::{ViewTable, provider_as_source};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use datafusion::sql::sqlparser::ast;
use weir_decode::Width;

use super::Session;
use crate::catalog::{Catalog, Column, Definition, ParseContext, Relation, Table, TableOptions, in_own_dialect};
use crate::connectors::Location;
use crate::error::Pointer;
use crate::secret::hide_secrets;
use crate::sql::{ColumnDefinition, Mentions, ObjectKind, Planner, Resolved, TableName, Tables, Written, parse_schema};
use crate::types::sql_name;
use crate::{Error, Result};

/// How many views may stand one inside another. It is Spark's limit too.
const MAX_VIEW_DEPTH: usize = 100;

#[derive(Clone)]
pub struct Resolver<'a> {
    pub session: &'a Session,
    pub state: &'a SessionState,
    pub mentions: Mentions,
    /// The schema that unqualified names are in.
    pub schema: String,
    /// The views that are being expanded, outermost first.
    pub views: Vec<(String, String)>,
}

impl Tables for Resolver<'_> {
    fn resolve(&self, name: &TableName) -> Result<Resolved> {
        let name = &self.search(name)?;
        self.check_readable(name)?;
        // What is wrong with a definition is not for a role to hear.
        self.find(name).map_err(|error| if self.is_restricted() { error.pointing(Pointer::Data) } else { error })
    }

    fn current_schema(&self) -> &str {
        &self.schema
    }
}

impl Resolver<'_> {
    fn find(&self, name: &TableName) -> Result<Resolved> {
        let table = match name {
            TableName::Location(location) => {
                let is_stream = self.locate(location)?.capabilities().is_unbounded;
                self.anonymous(&vec![("location".into(), location.clone())], is_stream, None)?
            }
            _ => match self.definition(name)? {
                view if view.create.kind == ObjectKind::View => {
                    let (plan, spellings) = self.view(&view).map_err(|error| view.origin.locate(error))?;
                    self.note_definition(view.origin.expanded());
                    // Moved under the view's own conditions, one of a role's that fails would tell of hidden rows.
                    let plan = if self.is_restricted() { crate::sql::workarounds::Barrier::over(plan) } else { plan };
                    return Ok(Resolved {
                        source: provider_as_source(Arc::new(ViewTable::new(plan, None))),
                        hidden: vec![],
                        spellings,
                    });
                }
                definition => {
                    if definition.create.columns.iter().any(|column| matches!(column, ColumnDefinition::Computed(..))) {
                        self.note_definition(definition.origin.through_columns());
                    }
                    self.table(&definition).map_err(|error| definition.origin.locate(error))?
                }
            },
        };
        table.options.check_readable()?;
        for (index, Column { field, .. }) in table.columns.iter().enumerate() {
            self.note_definition(&format!("{} {index} {} {}", table.name, field.name(), sql_name(field.data_type())));
        }
        self.session.seen_columns.lock().extend(table.columns.iter().take(100).map(|column| column.spelling.clone()));
        let is_open_ended = table.options.format.width == Width::AtLeast;
        let seen = |&column: &usize| {
            let column = &table.columns[column];
            !(column.is_hidden() || is_open_ended)
                || (self.mentions.contains(column.field.name()) && !self.is_restricted())
        };
        let columns = (0..table.columns.len()).filter(seen).collect();
        let table = Arc::new(table);
        self.session.context.inputs.set_confirmed(&table, false);
        if table.options.inferred.is_sampled {
            self.session.script.sampled.lock().push(table.clone());
        }
        Ok(Relation::new(table, columns).resolved())
    }

    fn note_definition(&self, text: &str) {
        self.session.script.definitions.lock().insert(text.to_owned());
    }

    pub fn planner(&self) -> Planner<'_> {
        Planner::new(self.state, self)
    }

    pub fn zone(&self) -> Arc<str> {
        self.planner().zone().clone()
    }

    pub fn qualify(&self, name: &ast::ObjectName) -> Result<(String, String)> {
        Catalog::qualify(&TableName::of(name)?, &self.schema)
    }

    pub fn definition(&self, name: &TableName) -> Result<Definition> {
        let name = self.search(name)?;
        self.session.catalog.lock().get(&name, &self.schema)
    }

    /// A view means the same to every client, so its names are not searched for in other schemas.
    pub fn search(&self, name: &TableName) -> Result<TableName> {
        if self.views.is_empty() { self.session.catalog.lock().search(name) } else { Ok(name.clone()) }
    }

    /// A view's plan, made afresh so that it follows its tables, and its columns' names.
    pub fn view(&self, view: &Definition) -> Result<(LogicalPlan, Vec<String>)> {
        view.check_usable()?;
        if self.views.len() >= MAX_VIEW_DEPTH {
            return Err(Error::new(format!(
                "views are nested too deeply: more than {MAX_VIEW_DEPTH} read one another"
            ))
            .with_help("keep the rows of one in a table, with CREATE TABLE … AS"));
        }
        let mut inner =
            Resolver { mentions: view.origin.mentions(), schema: view.entry.schema.clone(), ..self.clone() };
        inner.views.push((view.schema.clone(), view.name.clone()));
        let is_recursive = self.views.contains(&inner.views[self.views.len()]);
        let query = match &view.create.query {
            Some(query) if !is_recursive => query.clone(),
            _ => return Err(Error::new(format!("the view `{}` is defined in terms of itself", view.name))),
        };
        let (plan, mut names) = inner.planner().query(query)?;
        let given = view.create.columns.iter().map(ColumnDefinition::name);
        match given.len() {
            0 => {}
            count if count == names.len() => names = given.map(|name| name.value.clone()).collect(),
            count => {
                return Err(Error::new(format!("the view names {count} columns, and its query has {}", names.len())));
            }
        }
        let columns = plan
            .schema()
            .columns()
            .into_iter()
            .zip(&names)
            .map(|(column, name)| Expr::Column(column).alias(name.to_lowercase()));
        Ok((LogicalPlanBuilder::from(plan.clone()).project(columns)?.build()?, names))
    }

    pub fn table(&self, definition: &Definition) -> Result<Table> {
        let create = &definition.create;
        let planner = self.planner();
        let mut options = self.options(definition)?;
        self.recognise(&mut options);
        let mut partitions: Vec<String> = create.partitioned_by.iter().map(|name| name.value.to_lowercase()).collect();
        let mut fields = Table::declared_columns(create, planner.zone())?;
        if let Some(DataType::Struct(of_query)) =
            definition.entry.columns.as_ref().map(|it| parse_schema(it, planner.zone())).transpose()?
        {
            fields = of_query.iter().map(|field| field.as_ref().clone()).collect();
        } else if fields.iter().all(|field| partitions.contains(&field.name().to_lowercase())) {
            if definition.is_managed() {
                return Err(Error::new("the table has neither columns nor a location")
                    .with_help("add its columns, or WITH (location = '…')"));
            }
            let (stored, found) = self.discover(&definition.name, &mut options)?;
            if partitions.is_empty() {
                partitions = found.iter().map(|field| field.name().to_lowercase()).collect();
            }
            let undeclared =
                found.into_iter().filter(|it| fields.iter().all(|field| !field.name().eq_ignore_ascii_case(it.name())));
            fields = stored.into_iter().chain(undeclared).chain(fields.clone()).collect();
        }
        let is_column = |name: &String| fields.iter().any(|field| field.name().eq_ignore_ascii_case(name));
        if let Some((name, _)) = options.format.json_keys.iter().find(|(name, _)| !is_column(name)) {
            return Err(Error::new(format!("`mapping.{name}` names no column"))
                .with_help("only columns can be mapped: give a field of a struct the name of its key"));
        }
        let mut table = Table::new(&definition.name, options, &fields, &partitions, planner.zone())?;
        table.is_managed = definition.is_managed();
        table.schema_name = (!create.temporary).then(|| definition.schema.clone());
        let is_computing = create.columns.iter().any(|column| matches!(column, ColumnDefinition::Computed(..)));
        table.sql =
            self.session.context.options.cluster.as_ref().map(|_| definition.origin.for_executors(is_computing));
        table.complete(create, &planner)
    }

    pub fn options(&self, definition: &Definition) -> Result<TableOptions> {
        definition.check_usable()?;
        let mut written = definition.create.options.clone();
        let is_stream = definition.create.kind == ObjectKind::Stream;
        if !definition.entry.has_dialect {
            written = in_own_dialect(&written);
        }
        if definition.is_managed() {
            let directory = self.session.catalog.lock().managed_directory(definition)?;
            written.insert(
                0,
                (
                    "format".into(),
                    if written.iter().any(|(name, _)| name == "delimiter") { "csv" } else { "parquet" }.into(),
                ),
            );
            written.push(("location".into(), format!("{}/", directory.display())));
        }
        let mut context = self.parse_context();
        let written_in = &definition.entry.directory;
        if !definition.is_managed() && std::env::current_dir().is_ok_and(|here| here != *written_in) {
            context.directory = Some(written_in.clone());
        }
        let mut options = TableOptions::parse(&written, is_stream, &context)?;
        if is_stream && let Some(location) = &self.session.context.options.stream_location {
            options.location = self.locate(location)?;
        }
        Ok(options)
    }

    /// The table at a location that a statement only names.
    pub fn locate(&self, location: &str) -> Result<Location> {
        self.session.context.options.connectors.locate(location)
    }

    fn parse_context(&self) -> ParseContext {
        let connectors = self.session.context.options.connectors.clone();
        ParseContext { connectors, directory: None, may_list_files: true }
    }

    /// A table that a statement gives by its options. With no `fields`, its input tells them.
    pub fn anonymous(&self, written: &Written, is_stream: bool, fields: Option<&[Field]>) -> Result<Table> {
        let mut options = TableOptions::parse(written, is_stream, &self.parse_context())?;
        let location = written.iter().find(|(name, _)| name == "location").map_or("", |(_, location)| location);
        let name = hide_secrets(location);
        let (stored, partitions) =
            fields.map_or_else(|| self.discover(&name, &mut options), |fields| Ok((fields.to_vec(), vec![])))?;
        let names: Vec<_> = partitions.iter().map(|field| field.name().to_lowercase()).collect();
        Table::new(&name, options, &[stored, partitions].concat(), &names, &self.zone())
    }
}
