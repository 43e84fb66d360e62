//! Compiles the C core, and generates the bindings to its header.
//!
//! Cargo reruns this script after any change under `csrc`. Each output has a stamp file with a hash
//! of its inputs, and is made again only if that hash has changed.

use std::collections::HashMap;
use std::error::Error;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::{env, fs, io};

/// Each library by its pkg-config name, with the Debian package that provides it.
const LIBRARIES: [(&str, &str); 4] = [
    ("libibverbs", "libibverbs-dev"),
    ("librdmacm", "librdmacm-dev"),
    ("libisal", "libisal-dev"),
    ("liburing", "liburing-dev"),
];

fn find_files(folder: &Path, found: &mut Vec<PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        match entry?.path() {
            path if path.is_dir() => find_files(&path, found)?,
            path => found.push(path),
        }
    }
    Ok(())
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// The hash of each file's contents, as they were when first asked for.
#[derive(Default)]
struct Inputs(HashMap<PathBuf, u64>);

impl Inputs {
    fn hash<P: AsRef<Path>>(&mut self, files: impl IntoIterator<Item = P>) -> u64 {
        hash(Vec::from_iter(files.into_iter().map(|file| {
            let entry = self.0.entry(file.as_ref().into());
            *entry.or_insert_with_key(|file| hash(fs::read(file).ok()))
        })))
    }

    /// Covers the command, and every file that the compiler has listed in the object's `.d` file.
    fn stamp(&mut self, command: &str, object: &Path) -> io::Result<String> {
        let rule = fs::read_to_string(object.with_extension("d"))?;
        Ok(hash((command, self.hash(rule.split_whitespace()))).to_string())
    }
}

fn has_stamp(output: &Path, stamp: &str) -> bool {
    fs::read_to_string(output.with_extension("stamp")).is_ok_and(|stored| stored == stamp)
}

fn compiler(sanitize: bool) -> cc::Build {
    let mut build = cc::Build::new();
    build
        .includes(["csrc", "csrc/include"])
        .std("gnu11")
        .define("_GNU_SOURCE", None)
        // In every profile, so that tests run the code that users get.
        .opt_level(2)
        .flags(["-MD", "-fvisibility=hidden", "-fstack-protector-strong"])
        // The types of the operations' results rely on these.
        .flag("-Werror=incompatible-pointer-types")
        .flag("-Werror=implicit-function-declaration");
    if env::var_os("CARGO_CFG_DEBUG_ASSERTIONS").is_some() {
        build.define("ISERD_CHECKS", None);
    }
    if sanitize {
        build.flags(["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]);
    }
    build
}

fn compile(files: &[PathBuf], inputs: &mut Inputs, out: &Path) -> Result<(), Box<dyn Error>> {
    let sanitize = env::var_os("CARGO_FEATURE_SANITIZE").is_some();
    let mut build = compiler(sanitize);
    let tool = build.try_get_compiler()?;
    let version = tool.to_command().arg("--version").output()?.stdout;
    // Not the whole `Command`, which includes the environment and so differs from shell to shell.
    let command = format!("{:?} {:?} {version:?}", tool.path(), tool.args());

    let (mut objects, mut stale) = (Vec::new(), Vec::new());
    for source in files.iter().filter(|f| f.extension() == Some("c".as_ref())) {
        let name = source.to_string_lossy().replace('/', "-");
        let object = out.join(name).with_extension("o");
        let stamp = inputs.stamp(&command, &object);
        if !stamp.is_ok_and(|stamp| has_stamp(&object, &stamp)) {
            build.file(source);
            stale.push(object.clone());
        }
        objects.push(object);
    }
    for (made, object) in build.try_compile_intermediates()?.iter().zip(stale) {
        // An interrupted build must not leave the old stamp beside the new object.
        fs::write(object.with_extension("stamp"), "")?;
        fs::rename(made, &object)?;
        fs::rename(made.with_extension("d"), object.with_extension("d"))?;
        let stamp = inputs.stamp(&command, &object)?;
        fs::write(object.with_extension("stamp"), stamp)?;
    }
    let mut archive = cc::Build::new();
    archive.objects(objects).try_compile("iserd_core")?;

    if sanitize {
        // ASan's runtime must come first among the shared libraries.
        println!("cargo:rustc-link-lib=asan");
        println!("cargo:rustc-link-lib=ubsan");
    }
    for (library, package) in LIBRARIES {
        pkg_config::probe_library(library)
            .map_err(|error| format!("{library} is missing (on Debian: {package}): {error}"))?;
    }
    Ok(())
}

fn generate_bindings(headers: u64, out: &Path) -> Result<(), Box<dyn Error>> {
    let bindings = out.join("bindings.rs");
    let stamp = hash((headers, include_str!("build.rs"))).to_string();
    if has_stamp(&bindings, &stamp) {
        return Ok(());
    }
    fs::write(bindings.with_extension("stamp"), "")?;
    bindgen::Builder::default()
        .header("csrc/include/iserd.h")
        .clang_arg("-Icsrc/include")
        .allowlist_item("(iserd|ISERD)_.*")
        .prepend_enum_name(false)
        .derive_default(true)
        .generate()?
        .write_to_file(&bindings)?;
    // The table's rows and comments are also Rust tokens. src/engine/op.rs has the macro.
    let mut parts = Vec::new();
    find_files(Path::new("csrc/include/iserd/operations"), &mut parts)?;
    parts.sort();
    let table: String = parts
        .iter()
        .map(fs::read_to_string)
        .collect::<Result<_, _>>()?;
    let table = format!("operations! {{\n{table}}}\n");
    fs::write(out.join("operations.rs"), table)?;
    Ok(fs::write(bindings.with_extension("stamp"), stamp)?)
}

fn build() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let mut files = Vec::new();
    find_files(Path::new("csrc"), &mut files)?;
    files.sort();
    // Hashed before anything is compiled, so that the next build notices an edit made during this one.
    let mut inputs = Inputs::default();
    inputs.hash(&files);
    // Clippy links nothing, and has an `OUT_DIR` of its own.
    if !cfg!(clippy) {
        compile(&files, &mut inputs, &out)?;
    }
    let headers = files.iter().filter(|file| file.starts_with("csrc/include"));
    generate_bindings(inputs.hash(headers), &out)
}

fn main() {
    println!("cargo:rerun-if-changed=csrc");
    if let Err(error) = build() {
        println!("cargo::error={}", error.to_string().replace('\n', " "));
    }
}
