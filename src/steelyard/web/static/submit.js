// Sends the entry form without leaving the page, so that a refusal keeps the chosen files too.
const form = document.getElementById("entry");
const refusal = document.getElementById("refusal");
const bar = form.querySelector("progress");

function refuse(message) {
  const alert = Object.assign(document.createElement("p"), {
    className: "warning error",
    role: "alert",
    textContent: message,
  });
  refusal.replaceChildren(alert);
  refusal.focus();
}

function answered(request) {
  bar.hidden = true;
  const main = request.response?.querySelector("main");
  if (request.status < 300 && main) {
    document.title = request.response.title;
    document.querySelector("main").replaceWith(main);
    main.tabIndex = -1;
    main.focus({ preventScroll: true });
    scrollTo(0, 0);
  } else {
    // A sign-in may have begun or ended since the form was drawn.
    const sender = main?.querySelector("#sender");
    if (sender) document.getElementById("sender").replaceWith(sender);
    const said = main?.querySelector("[role=alert]");
    const cause = request.status ? `The server answered ${request.status} ${request.statusText}` : "The connection broke";
    refuse(said?.textContent ?? `${cause}. Press Submit again: the same entry never uses two slots.`);
  }
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (!bar.hidden) return; // the second click of two
  const fields = new FormData(form);
  const megabytes = fields.getAll("files").reduce((sum, file) => sum + file.size, 0) / 2 ** 20;
  if (megabytes > form.dataset.megabytes) {
    return refuse(`The upload has ${Math.ceil(megabytes)} MB, and the limit is ${form.dataset.megabytes} MB.`);
  }
  const request = new XMLHttpRequest(); // unlike fetch, it reports an upload's progress
  request.upload.onprogress = ({ loaded, total }) => Object.assign(bar, { max: total, value: loaded });
  request.onloadend = () => answered(request);
  request.open("POST", form.action);
  request.responseType = "document";
  request.send(fields);
  bar.hidden = false;
});
