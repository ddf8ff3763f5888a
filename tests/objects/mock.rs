//! A web server and a small S3 on loopback, whose answers a test can bend.
//!
//! The XML API of Google Cloud Storage differs from S3's in a few headers, and the store knows those too.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::support::Folder;

pub struct Request {
    pub method: String,
    pub path: String,
    pub query: BTreeMap<String, String>,
    /// By their names in lower case.
    pub headers: BTreeMap<String, String>,
    pub body: Vec<u8>,
}

pub struct Answer {
    status: u16,
    headers: Vec<(&'static str, String)>,
    body: Vec<u8>,
}

impl Answer {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, headers: Vec::new(), body: body.into() }
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }

    /// The range of `content` that `request` asks for, but at most `most` bytes. Its ETag is its checksum.
    pub fn of_file(request: &Request, content: &[u8], most: usize) -> Self {
        let range = request.headers.get("range").and_then(|it| it.strip_prefix("bytes=")?.split_once('-'));
        let answer = match range {
            None => Self::new(200, content),
            Some((first, _)) if first.parse::<usize>().unwrap() >= content.len() => Self::new(416, ""),
            Some((first, last)) => {
                let first: usize = first.parse().unwrap();
                let end = (last.parse::<usize>().unwrap() + 1).min(content.len()).min(first.saturating_add(most));
                let range = format!("bytes {first}-{}/{}", end - 1, content.len());
                Self::new(206, &content[first..end]).with("content-range", range)
            }
        };
        answer.with("etag", tag(content)).with("last-modified", "Mon, 02 Jun 2025 10:00:00 GMT")
    }

    /// The same with another value for a header, if it has that.
    pub fn replacing(mut self, name: &str, change: impl Fn(&str) -> String) -> Self {
        for (_, value) in self.headers.iter_mut().filter(|(own, _)| *own == name) {
            *value = change(value);
        }
        self
    }
}

fn tag(content: &[u8]) -> String {
    format!("\"{:08x}\"", crc32fast::hash(content))
}

fn decode(text: &str) -> String {
    percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned()
}

fn read_request(client: &TcpStream) -> Option<Request> {
    let mut reader = BufReader::new(client);
    let lines: Vec<_> = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let mut words = lines.first()?.split(' ');
    let method = words.next()?.to_owned();
    let target = words.next()?;
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let query = url::form_urlencoded::parse(query.as_bytes()).into_owned().collect();
    let headers = lines[1..].iter().filter_map(|line| line.split_once(": "));
    let headers: BTreeMap<_, _> = headers.map(|(name, value)| (name.to_lowercase(), value.to_owned())).collect();
    let mut body = vec![0; headers.get("content-length").map_or(0, |it| it.parse().unwrap())];
    reader.read_exact(&mut body).ok()?;
    Some(Request { method, path: decode(path), query, headers, body })
}

/// Starts a server, and gives its URL.
pub fn serve(mut answer: impl FnMut(&Request) -> Answer + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let Some(request) = read_request(&client) else { continue };
            let Answer { status, headers, body } = answer(&request);
            let mut head = format!("HTTP/1.1 {status} Mock\r\nconnection: close\r\ncontent-length: {}\r\n", body.len());
            head.extend(headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")));
            let body = if request.method == "HEAD" { &[][..] } else { &body };
            let _ = client.write_all(&[head.as_bytes(), b"\r\n", body].concat());
        }
    });
    url
}

pub type Objects = BTreeMap<String, Vec<u8>>;
type Hook = Box<dyn FnMut(&Request, &mut Objects) -> Option<Answer> + Send>;

#[derive(Default)]
struct State {
    objects: Objects,
    hook: Option<Hook>,
    /// Added to every ETag.
    generation: u32,
}

/// The bucket `s3://b`, and a folder whose jobs reach it.
pub struct MockS3 {
    pub folder: Folder,
    pub url: String,
    state: Arc<Mutex<State>>,
}

impl MockS3 {
    pub fn start() -> Self {
        let state = Arc::new(Mutex::new(State::default()));
        let shared = state.clone();
        let url = serve(move |request| {
            let State { objects, hook, generation } = &mut *shared.lock();
            let bent = hook.as_mut().and_then(|hook| hook(request, objects));
            bent.unwrap_or_else(|| answer_as_s3(request, objects, *generation))
        });
        let mut folder = Folder::new();
        folder.variables = vec![
            ("AWS_ENDPOINT_URL", url.clone()),
            ("AWS_ACCESS_KEY_ID", "mock".into()),
            ("AWS_SECRET_ACCESS_KEY", "mock".into()),
        ];
        Self { folder, url, state }
    }

    pub fn put(&self, key: &str, content: impl Into<Vec<u8>>) {
        self.state.lock().objects.insert(key.to_owned(), content.into());
    }

    pub fn remove_under(&self, prefix: &str) {
        self.state.lock().objects.retain(|key, _| !key.starts_with(prefix));
    }

    pub fn objects(&self) -> Objects {
        self.state.lock().objects.clone()
    }

    /// Gives every object another ETag, as encrypting them anew would.
    pub fn retag(&self) {
        self.state.lock().generation += 1;
    }

    /// From now on, `hook` may answer in the store's place.
    pub fn bend(&self, hook: impl FnMut(&Request, &mut Objects) -> Option<Answer> + Send + 'static) {
        self.state.lock().hook = Some(Box::new(hook));
    }

    #[track_caller]
    pub fn rows(&self, sql: &str) -> Vec<String> {
        self.folder.job(sql, &[]).exits(0).rows()
    }
}

impl Request {
    pub fn key(&self) -> &str {
        self.path.strip_prefix("/b/").unwrap_or_default()
    }

    pub fn is_copy(&self) -> bool {
        self.copy_source().is_some()
    }

    fn copy_source(&self) -> Option<&String> {
        self.headers.get("x-amz-copy-source").or(self.headers.get("x-goog-copy-source"))
    }
}

/// What a conditional write names an object's version by in Google's store. It is 0 where there is no object.
fn google_generation(content: Option<&Vec<u8>>) -> String {
    content.map_or(0, |content| u64::from(crc32fast::hash(content)) + 1).to_string()
}

fn answer_as_s3(request: &Request, objects: &mut Objects, generation: u32) -> Answer {
    let key = request.key();
    let tag = |content: &[u8]| format!("\"{generation}{}", &tag(content)[1..]);
    if request.query.contains_key("list-type") {
        let prefix = request.query.get("prefix").map_or("", String::as_str);
        let mut listing = String::new();
        for (key, content) in objects.iter().filter(|(key, _)| key.starts_with(prefix)) {
            listing += &format!(
                "<Contents><Key>{key}</Key><Size>{}</Size><ETag>{}</ETag><LastModified>2025-06-02T10:00:00Z</LastModified></Contents>",
                content.len(),
                tag(content)
            );
        }
        return Answer::new(200, format!("<ListBucketResult>{listing}</ListBucketResult>"));
    }
    if request.query.contains_key("delete") {
        let body = String::from_utf8_lossy(&request.body);
        let key = body.split_once("<Key>").unwrap().1.split_once("</Key>").unwrap().0;
        objects.remove(key);
        return Answer::new(200, format!("<DeleteResult><Deleted><Key>{key}</Key></Deleted></DeleteResult>"));
    }
    if request.method == "DELETE" {
        return Answer::new(if objects.remove(key).is_some() { 204 } else { 404 }, "");
    }
    if request.method != "PUT" {
        let Some(content) = objects.get(key) else { return Answer::new(404, "") };
        let answer = Answer::of_file(request, content, usize::MAX).replacing("etag", |_| tag(content));
        return answer.with("x-goog-generation", google_generation(Some(content)));
    }
    let content = match request.copy_source() {
        Some(source) => objects.get(&decode(source)["b/".len()..]).cloned(),
        None => Some(request.body.clone()),
    };
    let Some(content) = content else { return Answer::new(404, "") };
    let present = objects.get(key).map(|old| tag(old));
    let present_generation = google_generation(objects.get(key));
    if request.headers.get("x-goog-if-generation-match").is_some_and(|wanted| *wanted != present_generation)
        || request.headers.get("if-match").is_some_and(|wanted| Some(wanted) != present.as_ref())
        || (request.headers.contains_key("if-none-match") && present.is_some())
    {
        return Answer::new(412, "");
    }
    let answer =
        Answer::new(200, "").with("etag", tag(&content)).with("x-goog-generation", google_generation(Some(&content)));
    objects.insert(key.to_owned(), content);
    answer
}
