//! The settings of a store's client: those of the environment, and the table's options on top.
//!
//! Credentials are never mixed from the two, and those of the environment go only where the environment means them to.

use std::collections::BTreeMap;

use object_store::aws::AmazonS3ConfigKey;
use object_store::azure::AzureConfigKey;
use object_store::gcp::GoogleConfigKey;

use super::Cloud;
use crate::connectors::remote::Address;
use crate::secret::{is_secret, remember};
use crate::{Error, Result};

const AZURE_ACCOUNT: &str = "azure_storage_account_name";
const AZURE_ENDPOINT: &str = "azure_storage_endpoint";

/// The settings that say where requests go. Of two, the first counts.
const ENDPOINTS: [&str; 4] = ["aws_endpoint_url_s3", "aws_endpoint", AZURE_ENDPOINT, "google_base_url"];

/// Credentials that only sign a request, so that its receiver learns nothing it could use.
const SIGNING_KEYS: [&str; 2] = ["aws_secret_access_key", "azure_storage_account_key"];

/// Credentials that are sent, or are exchanged for a token that is. Whoever receives that can use it.
const BEARER_CREDENTIALS: [&str; 12] = [
    "aws_session_token",
    "aws_web_identity_token_file",
    "aws_container_authorization_token_file",
    "azure_storage_sas_key",
    "azure_storage_token",
    "azure_storage_client_secret",
    "azure_federated_token_file",
    "azure_use_azure_cli",
    "azure_fabric_session_token",
    "google_service_account",
    "google_service_account_key",
    "google_application_credentials",
];

const S3_KEY_ID: &str = "aws_access_key_id";

/// The domains of the clouds themselves, which their logins are meant for.
const CLOUD_DOMAINS: [(Cloud, &[&str]); 3] = [
    (Cloud::S3, &[".amazonaws.com", ".amazonaws.com.cn", ".api.aws"]),
    (Cloud::Gcs, &[".googleapis.com"]),
    (
        Cloud::Azure,
        &[".core.windows.net", ".core.chinacloudapi.cn", ".core.usgovcloudapi.net", ".fabric.microsoft.com"],
    ),
];

/// Settings, each under the one name that `object_store` gives it.
#[derive(Default)]
pub struct Settings {
    pub values: BTreeMap<String, String>,
    /// Whether an option names an endpoint that neither the environment nor the cloud vouches for.
    pub has_foreign_endpoint: bool,
}

impl Settings {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str).filter(|value| !["", "false"].contains(value))
    }

    pub fn has_any(&self, names: &[&str]) -> bool {
        names.iter().any(|name| self.get(name).is_some())
    }

    fn remove(&mut self, names: &[&str]) {
        self.values.retain(|name, _| !names.contains(&name.as_str()));
    }

    fn remove_credentials(&mut self) {
        self.remove(&SIGNING_KEYS);
        self.remove(&BEARER_CREDENTIALS);
    }

    fn endpoint(&self) -> Option<&str> {
        ENDPOINTS.iter().find_map(|name| self.get(name)).map(|url| url.trim_end_matches('/'))
    }

    /// Says whether the store of this `cloud` has a setting called `name`.
    fn set(&mut self, cloud: Cloud, name: &str, value: &str) -> bool {
        if cloud == Cloud::Azure && name.ends_with("connection_string") {
            self.set_connection_string(value);
            return true;
        }
        let own_name = match cloud {
            Cloud::S3 => name.parse::<AmazonS3ConfigKey>().map(|key| key.as_ref().to_owned()),
            Cloud::Gcs => name.parse::<GoogleConfigKey>().map(|key| key.as_ref().to_owned()),
            Cloud::Azure => name.parse::<AzureConfigKey>().map(|key| key.as_ref().to_owned()),
        };
        let Ok(own_name) = own_name else { return false };
        if is_secret(&own_name) {
            remember(value);
        }
        self.values.insert(own_name, value.to_owned());
        true
    }

    fn set_connection_string(&mut self, text: &str) {
        let part = |name: &str| {
            let mut parts = text.split(';').filter_map(|part| part.split_once('='));
            parts.find(|(own, _)| own.trim().eq_ignore_ascii_case(name)).map(|(_, value)| value.trim())
        };
        if let (Some(account), Some(suffix)) = (part("AccountName"), part("EndpointSuffix")) {
            let protocol = part("DefaultEndpointsProtocol").unwrap_or("https");
            self.set(Cloud::Azure, AZURE_ENDPOINT, &format!("{protocol}://{account}.blob.{suffix}"));
        }
        for (name, setting) in [
            ("AccountName", "account_name"),
            ("AccountKey", "account_key"),
            ("BlobEndpoint", "endpoint"),
            ("SharedAccessSignature", "sas_key"),
            ("UseDevelopmentStorage", "use_emulator"),
        ] {
            if let Some(value) = part(name) {
                self.set(Cloud::Azure, setting, value);
            }
        }
    }

    /// The Azure account that requests reach: by the endpoint where that shows one, and else by name.
    fn azure_account(&self) -> Option<String> {
        let endpoint = self.endpoint().and_then(|url| url::Url::parse(url).ok());
        let in_host = endpoint.as_ref().and_then(|url| url.host_str()?.split_once(".blob.")).map(|it| it.0);
        let in_path = endpoint.as_ref().and_then(|url| url.path_segments()?.next()).filter(|it| !it.is_empty());
        let in_host = in_host.and_then(|host| host.split('.').next());
        in_host.or(self.get(AZURE_ACCOUNT)).or(in_path).map(str::to_lowercase)
    }
}

impl Address {
    pub fn store_settings(&self) -> Result<Settings> {
        let variables = std::env::vars_os();
        self.merge_settings(
            variables.filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?))),
        )
    }

    fn merge_settings(&self, variables: impl Iterator<Item = (String, String)>) -> Result<Settings> {
        let cloud = Cloud::of(self)?;
        let prefix = match cloud {
            Cloud::S3 => "AWS_",
            Cloud::Gcs => "GOOGLE_",
            Cloud::Azure => "AZURE_",
        };
        let mut environment = Settings::default();
        for (name, value) in variables.filter(|(name, _)| name.starts_with(prefix)) {
            environment.set(cloud, &name.to_lowercase(), &value);
        }
        let mut options = Settings::default();
        for (name, value) in self.settings.iter().filter(|(name, _)| name != "instance_credentials") {
            if !options.set(cloud, name, value) {
                return Err(Error::new(format!("unknown option `{}{name}`", cloud.option_prefix())));
            }
        }

        let has_own_credentials = options.has_any(&SIGNING_KEYS) || options.has_any(&BEARER_CREDENTIALS);
        let has_other_key =
            options.get(S3_KEY_ID).zip(environment.get(S3_KEY_ID)).is_some_and(|(own, other)| own != other);
        // A token by itself completes the environment's keys.
        let is_only_token = options.has_any(&["aws_session_token"]) && !options.has_any(&SIGNING_KEYS);
        if has_other_key || (has_own_credentials && !is_only_token) {
            environment.remove_credentials();
        }
        if cloud == Cloud::Azure {
            self.keep_to_one_account(&mut environment, &mut options, has_own_credentials)?;
        }
        if let Some(endpoint) = options.endpoint() {
            environment.has_foreign_endpoint =
                environment.endpoint() != Some(endpoint) && !is_in_cloud(cloud, endpoint);
            environment.remove(&ENDPOINTS);
            environment.remove(&["azure_storage_use_emulator"]);
        }
        if environment.has_foreign_endpoint {
            environment.remove(&["aws_sse_customer_key_base64"]);
            if environment.has_any(&["aws_session_token"]) {
                // Temporary keys are of no use without their token.
                environment.remove(&[S3_KEY_ID, "aws_secret_access_key"]);
            }
            environment.remove(&BEARER_CREDENTIALS);
        }
        environment.values.extend(options.values);

        let is_url = |text: &str| url::Url::parse(text).is_ok_and(|url| url.scheme().starts_with("http"));
        if let Some(endpoint) = environment.endpoint().filter(|endpoint| !is_url(endpoint)) {
            return Err(Error::new(format!("the endpoint `{endpoint}` is no URL"))
                .with_help("write it like http://localhost:9000"));
        }
        Ok(environment)
    }

    /// Keeps the endpoint and the keys of one Azure account from being used for another.
    fn keep_to_one_account(&self, environment: &mut Settings, options: &mut Settings, has_own: bool) -> Result<()> {
        let url = url::Url::parse(&self.url).ok().filter(|url| !url.username().is_empty());
        let in_url = url.as_ref().and_then(|url| url.host_str()?.split('.').next()).map(str::to_lowercase);
        let conflict = |wanted: &str, source: &str, other: &str| {
            Error::new(format!("{self} is in the account `{wanted}`, and {source} are for the account `{other}`"))
        };
        if let (Some(wanted), Some(other)) = (&in_url, options.azure_account())
            && *wanted != other
        {
            return Err(conflict(wanted, "its options", &other).with_help("name the same account in both"));
        }
        let wanted = in_url.or(options.azure_account());
        if let (Some(wanted), Some(other)) = (&wanted, environment.azure_account())
            && *wanted != other
        {
            let of_account = [AZURE_ENDPOINT, "azure_storage_account_key", "azure_storage_sas_key"];
            if environment.has_any(&of_account) && !has_own && !options.has_any(&["azure_skip_signature"]) {
                return Err(conflict(wanted, "the AZURE_STORAGE variables", &other).with_help(
                    "give the table the option `azure.connection_string`, or set `azure.skip_signature` if it is public",
                ));
            }
            environment.remove(&of_account);
            environment.remove(&[AZURE_ACCOUNT]);
        }
        if !options.has_any(&[AZURE_ACCOUNT])
            && !environment.has_any(&[AZURE_ACCOUNT])
            && let Some(account) = wanted.or(environment.azure_account())
        {
            options.set(Cloud::Azure, AZURE_ACCOUNT, &account);
        }
        Ok(())
    }

    /// The options by which another process finds the same store, whatever its own variables say.
    pub fn whereabouts(&self) -> Vec<(String, String)> {
        let Ok(cloud) = Cloud::of(self) else { return Vec::new() };
        let locates_store =
            |name: &str| ENDPOINTS.contains(&name) || name.ends_with("_region") || name == AZURE_ACCOUNT;
        let settings = self.store_settings().unwrap_or_default();
        let locating = settings.values.into_iter().filter(|(name, _)| locates_store(name));
        locating.map(|(name, value)| (format!("{}{name}", cloud.option_prefix()), value)).collect()
    }
}

fn is_in_cloud(cloud: Cloud, endpoint: &str) -> bool {
    let Some(url) = url::Url::parse(endpoint).ok().filter(|url| url.scheme() == "https") else { return false };
    let host = url.host_str().unwrap_or_default();
    let mut domains = CLOUD_DOMAINS.iter().filter(|(own, _)| *own == cloud).flat_map(|(_, domains)| *domains);
    domains.any(|domain| host.ends_with(domain))
}
