// The views, in the order of the menu. `#NAME?a=b` shows the module views/NAME.js.
// With `style`, views/NAME.css is loaded too. A `private` view shows events, so it needs a secret.
//
// A module's default export is called once, with the element to fill. It may return any of:
//   show(parameters, status)  the view is opened, or its parameters or the secret have changed
//   update(status)            after show(), and with each new /status while the view is open
//   hide()                    the view is left
export const VIEWS = {
  overview: { title: "Overview", style: true },
  streams: { title: "Streams and clients", style: true },
  live: { title: "Live events", style: true, private: true },
  fields: { title: "Fields", style: true, private: true },
  "dead-letters": { title: "Dead letters", style: true, private: true },
  sql: { title: "SQL", style: true, private: true },
};
