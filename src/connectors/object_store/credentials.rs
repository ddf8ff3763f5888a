//! Clients of object stores. With no credentials, access is anonymous: only an option has the machine's own asked for.

use std::sync::Arc;
use std::time::Duration;

use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::{ClientOptions, ObjectStore, RetryConfig};

use super::Cloud;
use super::settings::Settings;
use super::transport::TransportConnector;
use crate::connectors::remote::Address;
use crate::{Error, Result};

impl Address {
    pub fn connect(&self) -> Result<Arc<dyn ObjectStore>> {
        let cloud = Cloud::of(self)?;
        let settings = self.store_settings()?;
        let is_anonymous = !self.may_ask_machine() && !has_credentials(cloud, &settings);
        let retry = RetryConfig { max_retries: 6, retry_timeout: Duration::from_secs(60), ..RetryConfig::default() };
        let client = ClientOptions::new().with_allow_http(true).with_timeout(Duration::from_secs(300));
        // The three builders have the same methods, and no trait in common.
        macro_rules! build {
            ($builder:ident, $url:expr) => {{
                let mut builder = $builder::new().with_url($url).with_retry(retry).with_client_options(client);
                for (name, value) in &settings.values {
                    if let Ok(key) = name.parse() {
                        builder = builder.with_config(key, value);
                    }
                }
                if is_anonymous {
                    builder = builder.with_skip_signature(true);
                }
                builder
                    .with_http_connector(TransportConnector)
                    .build()
                    .map(|store| Arc::new(store) as Arc<dyn ObjectStore>)
            }};
        }
        let built = match cloud {
            Cloud::S3 => build!(AmazonS3Builder, &self.url),
            Cloud::Gcs => build!(GoogleCloudStorageBuilder, &self.url),
            Cloud::Azure => {
                build!(MicrosoftAzureBuilder, format!("az://{}", self.url.split_once("://").unwrap_or_default().1))
            }
        };
        built.map_err(|error| Error::io(format_args!("reach {self}"), error))
    }

    /// Whether the metadata service may be asked for the machine's own credentials.
    fn may_ask_machine(&self) -> bool {
        let option = self.settings.iter().rfind(|(name, _)| name == "instance_credentials");
        let asked = option.map(|(_, value)| value.clone()).or_else(|| std::env::var("WEIR_INSTANCE_CREDENTIALS").ok());
        asked.is_some_and(|it| it.eq_ignore_ascii_case("true"))
    }
}

fn has_credentials(cloud: Cloud, settings: &Settings) -> bool {
    let has = |name: &str| settings.get(name).is_some();
    match cloud {
        Cloud::S3 => has("aws_access_key_id") || (has("aws_web_identity_token_file") && has("aws_role_arn")),
        Cloud::Gcs => {
            let has_default = std::env::home_dir()
                .is_some_and(|home| home.join(".config/gcloud/application_default_credentials.json").exists());
            let named = ["google_service_account", "google_service_account_key", "google_application_credentials"];
            settings.has_any(&named) || (has_default && !settings.has_foreign_endpoint)
        }
        Cloud::Azure => {
            let has_application = has("azure_storage_client_id")
                && has("azure_storage_tenant_id")
                && settings.has_any(&["azure_storage_client_secret", "azure_federated_token_file"]);
            has_application
                || settings.has_any(&[
                    "azure_storage_account_key",
                    "azure_storage_sas_key",
                    "azure_storage_token",
                    "azure_storage_use_emulator",
                    "azure_use_azure_cli",
                ])
        }
    }
}
