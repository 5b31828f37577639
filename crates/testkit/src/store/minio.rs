use std::process::Command;

use super::http::{Message, exchange};
use crate::process::Background;
use crate::{Run, TempDir, command, free_port, scratch, tools};

/// An S3 server with one empty bucket. It is killed, and its data removed, on drop.
#[derive(Debug)]
pub struct Minio {
    port: u16,
    _server: Background,
    _dir: TempDir,
}

impl Minio {
    pub const BUCKET: &str = "pgreel";
    pub const ACCESS_KEY: &str = "pgreel-test";
    pub const SECRET_KEY: &str = "pgreel-test-secret";
    pub const REGION: &str = "us-east-1";

    #[track_caller]
    pub fn start() -> Self {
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
        crate::wait_until("MinIO creates a bucket", || curl(port, "PUT", "").outcome().status.success());
        Self { port, _server: server, _dir: dir }
    }

    pub fn port(&self) -> u16 {
        self.port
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
