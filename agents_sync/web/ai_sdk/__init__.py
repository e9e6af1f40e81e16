"""The Vercel AI SDK's protocol, so that its `useChat` can be the page.

`views` reads the requests. `turns` finds a stored turn by the browser's id for its message.
`stream` encodes frames as the SDK's chunks, and `messages` gives the history in the SDK's form.
"""
