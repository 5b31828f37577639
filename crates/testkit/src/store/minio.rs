use std::process::Command;

use super::http::{Message, exchange};
use super::listing::cut_element;
use crate::process::Background;
use crate::{Run, TempDir, command, free_port, scratch, tools};

/// An S3 server with one empty bucket. It is killed, and its data removed, on drop.
#[derive(Debug)]
pub struct Minio {
    port: u16,
    _server: Background,
    dir: TempDir,
}

impl Minio {
    pub const BUCKET: &str = "pgreel";
    pub const ACCESS_KEY: &str = "pgreel-test";
    pub const SECRET_KEY: &str = "pgreel-test-secret";
    pub const REGION: &str = "us-east-1";

    #[track_caller]
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// With Object Lock, so that every version of every object stays for a day, whoever asks to delete it.
    #[track_caller]
    pub fn start_locked() -> Self {
        let this = Self::start_with(&["--header", "x-amz-bucket-object-lock-enabled: true"]);
        let rule = "<ObjectLockConfiguration><ObjectLockEnabled>Enabled</ObjectLockEnabled><Rule>\
                    <DefaultRetention><Mode>COMPLIANCE</Mode><Days>1</Days></DefaultRetention>\
                    </Rule></ObjectLockConfiguration>";
        this.curl("PUT", "?object-lock=").args(["--data-binary", rule]).succeed();
        this
    }

    /// Variables with temporary keys that may do only what this IAM policy allows.
    #[track_caller]
    pub fn env_limited_to(&self, policy: &str) -> Vec<(&'static str, String)> {
        let mut curl = command("curl");
        curl.args(["--silent", "--show-error", "--fail-with-body", "--aws-sigv4", "aws:amz:us-east-1:sts"]);
        curl.args(["--user", &format!("{}:{}", Self::ACCESS_KEY, Self::SECRET_KEY)]);
        curl.args([
            "--data",
            "Action=AssumeRole&Version=2011-06-15",
            "--data-urlencode",
            &format!("Policy={policy}"),
        ]);
        let mut reply = curl.arg(format!("http://127.0.0.1:{}/", self.port)).succeed();
        let names = [
            ("AWS_ACCESS_KEY_ID", "AccessKeyId"),
            ("AWS_SECRET_ACCESS_KEY", "SecretAccessKey"),
            ("AWS_SESSION_TOKEN", "SessionToken"),
        ];
        let keys =
            names.map(|(name, tag)| (name, cut_element(&mut reply, tag).expect("STS gives all three")));
        self.env().into_iter().chain(keys).collect()
    }

    #[track_caller]
    fn start_with(bucket_args: &[&str]) -> Self {
        let program = tools::minio().unwrap_or_else(|missing| panic!("{missing}"));
        tools::system_program("curl", "curl").unwrap_or_else(|missing| panic!("{missing}"));
        let (dir, port) = (scratch(), free_port());
        let mut minio = command(program);
        minio
            .args(["server", "--quiet", "--address", &format!("127.0.0.1:{port}")])
            .arg(dir.path().join("data"));
        minio.env("MINIO_ROOT_USER", Self::ACCESS_KEY).env("MINIO_ROOT_PASSWORD", Self::SECRET_KEY);
        minio.env("MINIO_UPDATE", "off").env("MINIO_BROWSER", "off");
        let health = Message::new("GET /minio/health/cluster HTTP/1.1", &[("Host", "127.0.0.1")], Vec::new());
        let healthy = || exchange(port, &health).is_ok_and(|reply| reply.status() == Some(200));
        let server = super::start_server(&mut minio, dir.path(), healthy);
        // The health check passes a moment before the server takes requests.
        crate::wait_until("MinIO creates a bucket", || {
            curl(port, "PUT", "").args(bucket_args).outcome().status.success()
        });
        Self { port, _server: server, dir }
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// Where the server keeps the bucket's objects, each as a directory.
    pub fn bucket_directory(&self) -> std::path::PathBuf {
        self.dir.path().join("data").join(Self::BUCKET)
    }

    /// The location of a repository in the bucket.
    pub fn url(&self, prefix: &str) -> String {
        format!("s3://{}/{prefix}", Self::BUCKET)
    }

    /// The `AWS_*` variables that reach this server.
    pub fn env(&self) -> Vec<(&'static str, String)> {
        env(self.port)
    }

    /// A signed `curl` request for `/KEY` or `?QUERY` of the bucket, with the query's names in order.
    pub fn curl(&self, method: &str, target: &str) -> Command {
        curl(self.port, method, target)
    }
}

pub(super) fn env(port: u16) -> Vec<(&'static str, String)> {
    vec![
        ("AWS_ENDPOINT_URL", format!("http://127.0.0.1:{port}")),
        ("AWS_ACCESS_KEY_ID", Minio::ACCESS_KEY.to_owned()),
        ("AWS_SECRET_ACCESS_KEY", Minio::SECRET_KEY.to_owned()),
        ("AWS_REGION", Minio::REGION.to_owned()),
    ]
}

pub(super) fn curl(port: u16, method: &str, target: &str) -> Command {
    let mut curl = command("curl");
    curl.args(["--silent", "--show-error", "--fail", "--request", method]);
    curl.args(["--aws-sigv4", &format!("aws:amz:{}:s3", Minio::REGION)]);
    curl.args(["--user", &format!("{}:{}", Minio::ACCESS_KEY, Minio::SECRET_KEY)]);
    curl.args(["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]);
    curl.arg(format!("http://127.0.0.1:{port}/{}{target}", Minio::BUCKET));
    curl
}
