use std::net::{Ipv4Addr, TcpStream};

use crate::process::Background;
use crate::{Run, TempDir, command, free_port, scratch, tools};

/// Creates a container, with a request that is signed by the account's shared key.
const CREATE_CONTAINER: &str = r#"
const [endpoint, account, key, container] = process.argv.slice(1);
const headers = { "x-ms-date": new Date().toUTCString(), "x-ms-version": "2021-08-06" };
const signed = "PUT" + "\n".repeat(12) + Object.entries(headers).map(pair => pair.join(":") + "\n").join("")
    + `/${account}/${account}/${container}\nrestype:container`;
const signature = require("crypto").createHmac("sha256", Buffer.from(key, "base64")).update(signed);
headers.authorization = `SharedKey ${account}:${signature.digest("base64")}`;
fetch(`${endpoint}/${container}?restype=container`, { method: "PUT", headers }).then(async reply => {
    if (reply.status != 201) throw new Error(await reply.text());
});"#;

/// An Azure blob server with one empty container. It is killed, and its data removed, on drop.
#[derive(Debug)]
pub struct Azurite {
    port: u16,
    _server: Background,
    _dir: TempDir,
}

impl Azurite {
    pub const ACCOUNT: &str = "pgreeltest";
    /// `pgreel-test-secret` in Base64.
    pub const KEY: &str = "cGdyZWVsLXRlc3Qtc2VjcmV0";
    pub const CONTAINER: &str = "pgreel";

    #[track_caller]
    pub fn start() -> Self {
        let program = tools::azurite().unwrap_or_else(|missing| panic!("{missing}"));
        let (dir, port) = (scratch(), free_port());
        let mut azurite = command(program);
        azurite.args(["--blobHost", "127.0.0.1", "--blobPort", &port.to_string()]);
        azurite
            .args(["--disableTelemetry", "--silent", "--skipApiVersionCheck", "--location"])
            .arg(dir.path());
        azurite.env("AZURITE_ACCOUNTS", format!("{}:{}", Self::ACCOUNT, Self::KEY));
        let listens = || TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok();
        let this = Self { port, _server: super::start_server(&mut azurite, dir.path(), listens), _dir: dir };
        command("node")
            .args(["--eval", CREATE_CONTAINER, &this.endpoint(), Self::ACCOUNT, Self::KEY, Self::CONTAINER])
            .succeed();
        this
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn endpoint(&self) -> String {
        endpoint(self.port)
    }

    /// The location of a repository in the container.
    pub fn url(&self, prefix: &str) -> String {
        format!("az://{}/{prefix}", Self::CONTAINER)
    }

    /// The `AZURE_*` variables that reach this server.
    pub fn env(&self) -> Vec<(&'static str, String)> {
        env(self.port)
    }
}

fn endpoint(port: u16) -> String {
    format!("http://127.0.0.1:{port}/{}", Azurite::ACCOUNT)
}

pub(super) fn env(port: u16) -> Vec<(&'static str, String)> {
    vec![
        ("AZURE_STORAGE_ENDPOINT", endpoint(port)),
        ("AZURE_STORAGE_ACCOUNT_NAME", Azurite::ACCOUNT.to_owned()),
        ("AZURE_STORAGE_ACCOUNT_KEY", Azurite::KEY.to_owned()),
    ]
}
