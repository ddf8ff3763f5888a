//! The materialized views that clients create. Each is a job of its own, and goes on when the server is restarted.

use std::collections::HashMap;
use std::path::PathBuf;

use tokio::runtime::Handle;
use tokio::sync::Mutex;
use tokio::task::JoinHandle;

use crate::catalog::Catalog;
use crate::connectors::file::partition::escape;
use crate::disk::none_if_missing;
use crate::session::Access;
use crate::sql::{Create, Statement, TableName, Target};
use crate::{Error, Options, Result, Script, Session};

/// A schema, and a name in it.
type Name = (String, String);

struct ViewJob {
    session: Session,
    task: JoinHandle<Result<()>>,
}

pub struct Views {
    owner: Session,
    /// The threads of the streams.
    runtime: Handle,
    jobs: Mutex<HashMap<Name, ViewJob>>,
}

impl ViewJob {
    async fn stop(self) {
        self.session.stop();
        let _ = self.task.await;
    }
}

/// Tells queries, the dashboard and the metrics that a view has stopped for this `cause`. `None` says that it runs.
fn set_failure(session: &Session, name: &Name, cause: Option<String>) {
    metrics::gauge!("weir_view_failed", "view" => format!("{}.{}", name.0, name.1)).set(u8::from(cause.is_some()));
    if let Some(board) = &session.options().board {
        board.set_failure(name, cause.clone());
    }
    session.set_view_failure(name, cause);
}

impl Views {
    pub fn new(owner: Session, runtime: Handle) -> Self {
        Self { owner, runtime, jobs: Mutex::default() }
    }

    fn checkpoint_directory(&self, (schema, name): &Name) -> PathBuf {
        let local = self.owner.options().warehouse.clone().filter(|it| !it.to_string_lossy().contains("://"));
        local.unwrap_or(".weir".into()).join("_views").join(escape(schema)).join(escape(name))
    }

    fn session(&self, name: &Name, schema: &str, fresh: bool, check_only: bool) -> Result<Session> {
        let options = Options {
            state: Some(self.checkpoint_directory(name)),
            rejects: None,
            fresh,
            check_only,
            ..self.owner.options().clone()
        };
        let session = self.owner.sibling(options, Access::Owner)?;
        session.catalog().use_schema(schema)?;
        Ok(session)
    }

    fn start(&self, name: &Name, script: Script, schema: &str, fresh: bool) -> Result<ViewJob> {
        let session = self.session(name, schema, fresh, false)?;
        let own = session.clone();
        let name = name.clone();
        set_failure(&own, &name, None);
        let task = self.runtime.spawn(async move {
            let ended = own.execute(script).await;
            if let Err(error) = &ended
                && !error.is_interrupted()
            {
                set_failure(&own, &name, Some(error.message().to_owned()));
                tracing::warn!("the view {} has stopped: {error}", name.1);
            }
            ended
        });
        Ok(ViewJob { session, task })
    }

    /// Starts those that have a checkpoint here. Any other belongs to a job file.
    pub async fn resume(&self) -> Result<()> {
        for view in self.owner.visible()?.into_iter().filter(|it| it.create.materialized) {
            let script = Script::new(&view.name, &view.entry.sql);
            let name = (view.schema, view.name);
            if self.checkpoint_directory(&name).exists() {
                let job = self.start(&name, script, &view.entry.schema, self.owner.options().fresh)?;
                self.jobs.lock().await.insert(name, job);
            }
        }
        Ok(())
    }

    /// Whether `name` is a materialized view. It is an error if it is one of a job file that is running.
    pub fn has(&self, name: &Name) -> Result<bool> {
        let found =
            self.owner.catalog().find(&name.0, &name.1, false).ok().flatten().filter(|it| it.create.materialized);
        let is_filled = self.owner.options().board.as_ref().is_some_and(|board| board.is_filling(name));
        if is_filled && !self.checkpoint_directory(name).exists() {
            return Err(Error::new(format!("`{}` is being filled by the server's job", name.1))
                .with_help("change the job's file, and restart the server"));
        }
        Ok(found.is_some())
    }

    /// Returns once the view's streams have started. `schema` is the one that the client uses.
    pub async fn create(&self, create: &Create, script: Script, schema: &str) -> Result<()> {
        let name = Catalog::qualify(&TableName::of(&create.name)?, schema)?;
        let mut jobs = self.jobs.lock().await;
        self.try_out(std::slice::from_ref(&name), &script, self.session(&name, schema, false, true)?).await?;
        let exists = self.owner.catalog().find(&name.0, &name.1, false)?.is_some();
        if exists && !create.or_replace {
            return Ok(());
        }
        if self.has(&name)?
            && let Some(old) = jobs.remove(&name)
        {
            old.stop().await;
        }
        let mut job = self.start(&name, script, schema, true)?;
        let started = job.session.started();
        match started.run_until_cancelled(&mut job.task).await.transpose()? {
            Some(Err(error)) => {
                let made = self.owner.catalog().find(&name.0, &name.1, false)?;
                if let Some(view) = made {
                    self.owner.catalog().remove(&view)?;
                }
                self.forget(&name).and(Err(error))
            }
            Some(Ok(())) => Ok(()),
            None => {
                jobs.insert(name, job);
                Ok(())
            }
        }
    }

    /// What `statement` would drop or replace in `session`. It is an error if it would change a table that the server's
    /// job is filling.
    pub fn removed_by(&self, statement: &Statement, session: &Session) -> Result<Vec<Name>> {
        let schema = session.catalog().current_schema().to_owned();
        let qualified = |name| Catalog::qualify(&TableName::of(name)?, &schema);
        let found = |name| Catalog::qualify(&session.catalog().search(&TableName::of(name)?)?, &schema);
        let names = match statement {
            Statement::Create(create) if create.or_replace => vec![qualified(&create.name)?],
            Statement::Insert(insert) if let Target::Table(name) = &insert.target => {
                self.has(&found(name)?)?;
                Vec::new()
            }
            Statement::Drop { names, .. } => names.iter().map(found).collect::<Result<_>>()?,
            Statement::DropSchema { name, cascade: true, .. } => {
                let objects = session.visible()?.into_iter().map(|it| (it.schema, it.name));
                objects.filter(|(schema, _)| *schema == name.value.to_lowercase()).collect()
            }
            _ => Vec::new(),
        };
        for name in &names {
            self.has(name)?;
        }
        Ok(names)
    }

    /// Fails if `script`, which drops or replaces `names`, would fail, or would leave another view without what it reads.
    /// `trial` is a session that only plans.
    pub async fn try_out(&self, names: &[Name], script: &Script, trial: Session) -> Result<()> {
        trial.execute(script.clone()).await?;
        self.check_others(&trial, names).await
    }

    /// Fails if a view, other than those that have these `names`, lacks what it reads in the catalog of `trial`.
    pub async fn check_others(&self, trial: &Session, names: &[Name]) -> Result<()> {
        for view in trial.visible()?.into_iter().filter(|it| it.create.materialized) {
            let name = (view.schema.clone(), view.name.clone());
            if !names.contains(&name)
                && self.checkpoint_directory(&name).exists()
                && trial.plan_view(view).await.is_err()
            {
                return Err(
                    Error::new(format!("the materialized view `{}` needs this", name.1)).with_help("drop that first")
                );
            }
        }
        Ok(())
    }

    /// Stops a view for good, so that it can be dropped.
    pub async fn end(&self, name: &Name) -> Result<()> {
        if let Some(job) = self.jobs.lock().await.remove(name) {
            job.stop().await;
        }
        self.forget(name)
    }

    fn forget(&self, name: &Name) -> Result<()> {
        set_failure(&self.owner, name, None);
        if let Some(board) = &self.owner.options().board {
            board.forget_table(name);
        }
        let removed = none_if_missing(std::fs::remove_dir_all(self.checkpoint_directory(name)));
        removed.map(drop).map_err(|error| Error::io("remove the view's checkpoint", error))
    }

    pub async fn stop(&self) {
        futures::future::join_all(self.jobs.lock().await.drain().map(|(_, job)| job.stop())).await;
    }
}
