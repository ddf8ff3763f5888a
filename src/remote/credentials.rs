//! Clients of object stores, with the credentials that the variables and the options give.

use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::*;

use super::Address;
use crate::secret::{is_secret, remember};
use crate::{Error, Result};

impl Address {
    /// The settings in the environment and then in its options, under the names that `object_store` knows.
    fn configuration(&self, variables: &str) -> Vec<(String, String, bool)> {
        let environment =
            std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
        let environment = environment
            .filter(|(name, _)| name.starts_with(variables))
            .map(|(name, value)| (name.to_lowercase(), value, false));
        let all = environment.chain(self.settings.iter().map(|(name, value)| (name.clone(), value.clone(), true)));
        let all =
            all.filter(|(name, ..)| name != "instance_credentials").flat_map(|(name, value, is_option)| {
                match name.ends_with("connection_string") {
                    true => value
                        .split(';')
                        .filter_map(connection_setting)
                        .map(|(name, value)| (name.into(), value.into(), false))
                        .collect(),
                    false => vec![(name, value, is_option)],
                }
            });
        let mut all: Vec<(String, String, bool)> = all.collect();
        // The library has several names for it, and would let a variable's win.
        let has_endpoint = all.iter().any(|(name, _, is_option)| *is_option && name.contains("endpoint"));
        all.retain(|(name, _, is_option)| *is_option || !has_endpoint || !name.contains("endpoint"));
        all.iter().filter(|(name, ..)| is_secret(name)).for_each(|(_, value, _)| remember(value));
        all
    }

    /// The options by which another process finds the same store, whatever its own variables say.
    #[cfg(feature = "cluster")]
    pub fn whereabouts(&self) -> Vec<(String, String)> {
        let family = self.family();
        let variables = [("s3", "AWS_"), ("gcs", "GOOGLE_"), ("azure", "AZURE_")].into_iter().find(|it| it.0 == family);
        let is_place =
            |name: &str| ["endpoint", "region", "account_name", "base_url"].iter().any(|it| name.contains(it));
        let all = variables.into_iter().flat_map(|(_, variables)| self.configuration(variables));
        all.filter(|(name, ..)| is_place(name) && !name.contains("_url_") || name.ends_with("url_s3"))
            .map(|(name, value, _)| (format!("{family}.{name}"), value))
            .collect()
    }

    /// With no credentials, access is anonymous. Only an option has the machine's own asked for.
    pub(super) fn connect(&self) -> Result<Arc<dyn ObjectStore>> {
        let asked =
            self.settings.iter().rfind(|(name, _)| name == "instance_credentials").map(|(_, value)| value.clone());
        let may_ask = asked
            .or_else(|| std::env::var("WEIR_INSTANCE_CREDENTIALS").ok())
            .is_some_and(|it| it.eq_ignore_ascii_case("true"));
        let retry = RetryConfig { max_retries: 6, retry_timeout: Duration::from_secs(60), ..RetryConfig::default() };
        let client = ClientOptions::new().with_allow_http(true).with_timeout(Duration::from_secs(300));
        macro_rules! configured {
            ($builder:ident, $variables:literal, $url:expr) => {{
                let mut builder = $builder::new().with_url($url).with_retry(retry).with_client_options(client);
                for (name, value, is_option) in self.configuration($variables) {
                    if name.contains("endpoint")
                        && !url::Url::parse(&value).is_ok_and(|url| url.scheme().starts_with("http"))
                    {
                        return Err(Error::new(format!("the endpoint `{value}` is no URL"))
                            .with_help("write it like http://localhost:9000"));
                    }
                    match name.parse() {
                        Ok(key) => builder = builder.with_config(key, value),
                        Err(_) if is_option => {
                            return Err(Error::new(format!("unknown option `{}.{name}`", self.family())));
                        }
                        Err(_) => {}
                    }
                }
                builder
            }};
        }
        let built: object_store::Result<Arc<dyn ObjectStore>> = match self.family() {
            "s3" => {
                let builder = configured!(AmazonS3Builder, "AWS_", &self.url);
                let keys = [AmazonS3ConfigKey::AccessKeyId, AmazonS3ConfigKey::WebIdentityTokenFile];
                let is_anonymous = !may_ask
                    && builder.get_config_value(&keys[0]).is_none()
                    && (builder.get_config_value(&keys[1]).is_none()
                        || builder.get_config_value(&AmazonS3ConfigKey::RoleArn).is_none());
                if is_anonymous { builder.with_skip_signature(true) } else { builder }
                    .build()
                    .map(|it| Arc::new(it) as _)
            }
            "gcs" => {
                let builder = configured!(GoogleCloudStorageBuilder, "GOOGLE_", &self.url);
                let has_default = std::env::home_dir()
                    .is_some_and(|home| home.join(".config/gcloud/application_default_credentials.json").exists());
                let is_credential = |(name, ..): &(String, _, _)| {
                    ["service_account", "application_credentials"].iter().any(|it| name.contains(it))
                };
                let is_anonymous = !may_ask && !has_default && !self.configuration("GOOGLE_").iter().any(is_credential);
                if is_anonymous { builder.with_skip_signature(true) } else { builder }
                    .build()
                    .map(|it| Arc::new(it) as _)
            }
            _ => {
                use AzureConfigKey::*;
                let url = format!("az://{}", self.url.split_once("://").unwrap_or_default().1);
                let builder = configured!(MicrosoftAzureBuilder, "AZURE_", url);
                let has = |key: &AzureConfigKey| builder.get_config_value(key).is_some_and(|value| value != "false");
                let has_application =
                    [ClientId, AuthorityId].iter().all(has) && [ClientSecret, FederatedTokenFile].iter().any(has);
                let is_anonymous = !may_ask
                    && !has_application
                    && ![AccessKey, SasKey, Token, UseEmulator, UseAzureCli].iter().any(has);
                if is_anonymous { builder.with_skip_signature(true) } else { builder }
                    .build()
                    .map(|it| Arc::new(it) as _)
            }
        };
        built.map_err(|error| Error::io(format_args!("reach {self}"), error))
    }
}

/// A part of an Azure connection string, as a setting.
fn connection_setting(part: &str) -> Option<(&'static str, &str)> {
    let (name, value) = part.split_once('=')?;
    let names = [
        ("AccountName", "account_name"),
        ("AccountKey", "account_key"),
        ("BlobEndpoint", "endpoint"),
        ("SharedAccessSignature", "sas_key"),
        ("UseDevelopmentStorage", "use_emulator"),
    ];
    names.iter().find(|(own, _)| own.eq_ignore_ascii_case(name)).map(|(_, setting)| (*setting, value))
}
