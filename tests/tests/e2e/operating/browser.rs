//! Debian's Chromium, driven by WebDriver.

use serde_json::{Value, json};
use synrace_lab::{Host, Process, wait_for, wait_until};

const DRIVER: &str = "http://127.0.0.1:9515";

pub struct Browser {
    host: Host,
    session: String,
    _driver: Process,
}

impl Browser {
    pub fn start(host: &Host) -> Self {
        let driver =
            host.spawn("env HOME=/run TMPDIR=/run LANG=en_GB.UTF-8 chromedriver --port=9515");
        wait_until("chromedriver", || {
            host.try_run(&format!("curl --disable --noproxy * {DRIVER}/status"))
                .succeeded()
        });
        let mut browser = Self {
            host: host.clone(),
            session: format!("{DRIVER}/session"),
            _driver: driver,
        };
        let flags = [
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--no-proxy-server",
            "--disable-dev-shm-usage",
            "--host-resolver-rules=MAP *.* ~NOTFOUND, EXCLUDE 198.18.0.1",
        ];
        let wanted = json!({ "goog:chromeOptions": { "args": flags }, "goog:loggingPrefs": { "browser": "ALL" } });
        let session = browser.post("", json!({ "capabilities": { "alwaysMatch": wanted } }));
        browser.session += &format!("/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: Value) -> Value {
        let curl = format!(
            "curl --disable --silent --noproxy * --json @- {}{path}",
            self.session
        );
        let mut answer: Value =
            serde_json::from_str(&self.host.run_with_input(&curl, &body.to_string())).unwrap();
        assert!(answer["value"].get("error").is_none(), "{path}: {answer}");
        answer["value"].take()
    }

    /// A command of the DevTools protocol.
    pub fn devtools(&self, command: &str, parameters: Value) -> Value {
        self.post(
            "/goog/cdp/execute",
            json!({ "cmd": command, "params": parameters }),
        )
    }

    #[track_caller]
    pub fn evaluate(&self, expression: &str) -> Value {
        self.post(
            "/execute/sync",
            json!({ "script": format!("return {expression}"), "args": [] }),
        )
    }

    /// Waits until an element is visible with all these words in it.
    #[track_caller]
    pub fn await_text(&self, id: &str, words: &[&str]) {
        wait_for(&format!("{words:?} in #{id}"), || {
            let text = self.evaluate(&format!(
                "((it) => it.checkVisibility() && it.innerText)(document.getElementById('{id}'))"
            ));
            text.as_str()
                .filter(|text| words.iter().all(|word| text.contains(word)))
                .map(drop)
        });
    }

    /// Types into a form's fields, and presses Enter in the last.
    pub fn submit(&self, form: &str, fields: &[(&str, &str)]) {
        self.evaluate(&format!("document.getElementById('{form}').reset()"));
        for (index, (name, text)) in fields.iter().enumerate() {
            let found = self.post(
                "/element",
                json!({ "using": "css selector", "value": format!("#{form} [name={name}]") }),
            );
            let id = found
                .as_object()
                .unwrap()
                .values()
                .next()
                .unwrap()
                .as_str()
                .unwrap();
            let enter = if index + 1 == fields.len() {
                "\u{e007}"
            } else {
                ""
            };
            self.post(
                &format!("/element/{id}/value"),
                json!({ "text": format!("{text}{enter}") }),
            );
        }
    }

    /// Also saves a picture of the whole page, if `SYNRACE_SCREENSHOTS` names a folder.
    pub fn look(&self, width: u32, scheme: &str, name: &str) {
        let screen =
            json!({ "width": width, "height": 800, "deviceScaleFactor": 1, "mobile": width < 500 });
        self.devtools("Emulation.setDeviceMetricsOverride", screen);
        self.devtools(
            "Emulation.setEmulatedMedia",
            json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] }),
        );
        if let Ok(folder) = std::env::var("SYNRACE_SCREENSHOTS") {
            let height = self.evaluate("document.documentElement.scrollHeight");
            let clip = json!({ "x": 0, "y": 0, "width": width, "height": height, "scale": 1 });
            let picture = self.devtools(
                "Page.captureScreenshot",
                json!({ "clip": clip, "captureBeyondViewport": true }),
            );
            self.host
                .write("/run/picture", picture["data"].as_str().unwrap());
            self.host.run_with_input(
                "sh",
                &format!("base64 -d /run/picture > '{folder}/{name}.png'"),
            );
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        self.host.try_run(&format!(
            "curl --disable --noproxy * --request DELETE {}",
            self.session
        ));
    }
}
