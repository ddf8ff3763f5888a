//! `pg_catalog` and `information_schema`, by which tools find tables. They are in a DataFusion session of their own,
//! which knows the columns of what the client may read, and has no way to any row or file.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::catalog::{MemorySchemaProvider, TableProvider};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{ColumnarValue, Expr, TableType, Volatility, create_udf};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::{DataFrame, SQLOptions, SessionConfig, SessionContext};
use datafusion::sql::parser::Statement;
use datafusion_pg_catalog::pg_catalog::context::EmptyContextProvider;
use datafusion_pg_catalog::setup_pg_catalog;
use datafusion_pg_catalog::sql::PostgresCompatibilityParser;

use super::login::VERSION;
use super::request::PUBLIC;
use super::rows::plain;
use crate::catalog::{DEFAULT_SCHEMA, Definition, Entry};
use crate::sql::{ObjectKind, check_catalog_query};
use crate::types::sql_identifier;
use crate::{Error, Result, Script, Session};

const DATABASE: &str = "weir";

#[derive(Debug)]
struct Listed(SchemaRef, TableType);

#[async_trait]
impl TableProvider for Listed {
    fn schema(&self) -> SchemaRef {
        self.0.clone()
    }

    fn table_type(&self) -> TableType {
        self.1
    }

    async fn scan(
        &self,
        _: &dyn datafusion::catalog::Session,
        _: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> datafusion::common::Result<Arc<dyn ExecutionPlan>> {
        Err(Error::new("one query cannot read both a table and PostgreSQL's catalog").with_help("ask twice").into())
    }
}

/// Adds a function with no arguments.
fn register_constant(context: &SessionContext, name: &str, value: Option<String>) {
    let answer = move |_: &[ColumnarValue]| Ok(ColumnarValue::Scalar(ScalarValue::Utf8(value.clone())));
    context.register_udf(create_udf(name, Vec::new(), DataType::Utf8, Volatility::Stable, Arc::new(answer)));
}

pub struct PgCatalog {
    context: SessionContext,
    parser: PostgresCompatibilityParser,
    /// What the catalog was built from. It is reused until that changes, since tools ask by the ids of earlier answers.
    entries: Vec<Entry>,
}

impl PgCatalog {
    /// The catalog of what `session` may read: `old` if that is still up to date, and else a new one.
    pub async fn current(old: Option<Arc<Self>>, session: &Session, user: &str) -> Result<Arc<Self>> {
        let definitions: Vec<_> =
            session.visible()?.into_iter().filter(|it| it.create.kind != ObjectKind::Stream).collect();
        let entries: Vec<_> = definitions.iter().map(|definition| definition.entry.clone()).collect();
        if let Some(old) = old.filter(|old| old.entries == entries) {
            return Ok(old);
        }
        let config =
            SessionConfig::new().with_default_catalog_and_schema(DATABASE, PUBLIC).with_information_schema(true);
        let context = SessionContext::new_with_config_rt(config.with_target_partitions(1), session.memory());
        let has_public = session.catalog().schemas()?.iter().any(|schema| schema == PUBLIC);
        for Definition { schema, name, create, .. } in definitions {
            let all = format!("SELECT * FROM {}.{}", sql_identifier(&schema), sql_identifier(&name));
            // A table whose files are gone is listed too, and says so when it is read.
            let columns = session.columns(Script::from(all).without_variables()).await.ok().flatten();
            let kind = if create.kind == ObjectKind::View { TableType::View } else { TableType::Base };
            let listed =
                Listed(plain(&columns.unwrap_or_else(|| datafusion::arrow::datatypes::Schema::empty().into())), kind);
            let schema = if schema == DEFAULT_SCHEMA && !has_public { PUBLIC } else { &schema };
            if let Some(database) = context.catalog(DATABASE).filter(|it| it.schema(schema).is_none()) {
                database.register_schema(schema, Arc::new(MemorySchemaProvider::new()))?;
            }
            context.register_table(datafusion::common::TableReference::partial(schema, name), Arc::new(listed))?;
        }
        setup_pg_catalog(&context, DATABASE, EmptyContextProvider).map_err(|error| *error)?;
        let version = format!("PostgreSQL {VERSION} (weir {})", env!("CARGO_PKG_VERSION"));
        register_constant(&context, "version", Some(version));
        register_constant(&context, "session_user", Some(user.to_owned()));
        Ok(Arc::new(Self { context, parser: PostgresCompatibilityParser::new(), entries }))
    }

    /// Has `current_schema()` give `schema`.
    pub fn use_schema(&self, schema: Option<String>) {
        register_constant(&self.context, "current_schema", schema);
    }

    pub async fn plan(&self, sql: &str) -> Result<DataFrame> {
        check_catalog_query(sql)?;
        let statement = self.parser.parse(sql)?.pop().ok_or_else(|| Error::new("a query is needed here"))?;
        let plan = self.context.state().statement_to_plan(Statement::Statement(Box::new(statement))).await?;
        SQLOptions::new()
            .with_allow_ddl(false)
            .with_allow_dml(false)
            .with_allow_statements(false)
            .verify_plan(&plan)?;
        Ok(DataFrame::new(self.context.state(), plan))
    }
}
